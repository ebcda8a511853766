"""What a model knows of a robot: the scale of its actions, states and rewards, and its discrete choices."""
