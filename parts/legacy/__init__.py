"""What only a stored model needs, in order to predict and resume as it did. A new model enters none of it."""
