"""LeWorldModel's planning tasks, with stable-worldmodel's environments, solver and evaluator."""
