"""Print policies' true success rates from new starts, as a JSON list. This program runs in Meta-World's own Python.

python -m tools.bench.ranking.trying TASK SPLIT FILE.py:NAME ...
"""

import sys

from support.policies import named_in_file
from support.storage.files import to_json
from tools.bench.ranking.protocol import NEW_STARTS
from tools.bench.ranking.simulator import Robot, succeeds

if __name__ == "__main__":
    task, split, *specs = sys.argv[1:]
    robot = Robot(task)
    seeds = NEW_STARTS[split]
    policies = map(named_in_file, specs)
    print(to_json([sum(succeeds(robot, policy, seed) for seed in seeds) / len(seeds) for policy in policies]))
    robot.renderer.close()
