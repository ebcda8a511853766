"""What the benchmark holds fixed. The policies are in clones.py."""

TASKS = ("pick-place", "coffee-pull", "soccer")
SIZE = 128  # of both cameras
MAX_STEPS = 50
COLLECTOR = "demos_20"  # the policy whose episodes are added to the demonstrations
# The parts of a task's data. The last two are new starts, which no world model or policy trains on.
EPISODES = {"demo": 55, "policy": 150, "random": 30, "validation": 40, "test": 40}
FIRST_SEEDS = {"demo": 10_000, "policy": 20_000, "random": 30_000, "validation": 40_000, "test": 50_000}
# For policy_improvement: the demonstrations with which a clone succeeds 25 to 60% of the time, and the starts' seeds.
CLONED_FROM = {"pick-place": 20, "coffee-pull": 8, "soccer": 20}
NEW_STARTS = {"validation": range(60_000, 60_100), "test": range(70_000, 70_100)}
