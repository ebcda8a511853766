"""Models that a trainer uses and does not train: codecs and text encoders."""
