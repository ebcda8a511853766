"""Around train_moe.py: the encodings of scenes, and its scores."""
