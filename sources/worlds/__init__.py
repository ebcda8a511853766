"""Sources that are generated, and can be stepped: the built-in worlds, and Gymnasium environments."""
