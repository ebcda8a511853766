"""Trying things in a trained world model: its starts, replays, policies' rollouts and their scores, and agents."""
