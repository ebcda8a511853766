"""Around train_tokenizer.py: its tasks and its scores."""
