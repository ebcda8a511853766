"""Around train_jepa.py: its actions, planner and scores."""
