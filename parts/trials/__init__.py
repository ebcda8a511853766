"""Using a trained world model: initial states, replays, policies' rollouts and their scores, and agents."""
