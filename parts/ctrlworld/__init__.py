"""Around train_ctrlworld.py: its inputs, outcomes, simulator and scores, and SVD's adapter."""
