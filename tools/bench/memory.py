"""Estimate a `full` preset's training memory on a GPU in bf16, without one.

python -m tools.bench.memory STAGE [the trainer's flags]

`bash run.sh doctor` makes the same estimate for every trainer. This one takes any flags.
"""

import sys
import tempfile
from pathlib import Path

from support.errors import require, run_main
from tools.doctor.estimate import estimate
from tools.doctor.plans import plan_for
from tools.stages import STAGES


def main() -> None:
    require(sys.argv[1:] and sys.argv[1] in STAGES, str(__doc__))
    with tempfile.TemporaryDirectory() as folder:
        plan = plan_for(sys.argv[1], ["--preset=full", *sys.argv[2:], "--device=cpu"], Path(folder))
        facts = estimate(plan.stage, plan.words("estimate"))
    lasting = facts["lasting_bytes"] / 1e9
    print(f"{facts['parameters']:,} parameters, {lasting:.1f} GB; activations {facts['step_bytes'] / 1e9:.1f} GB")


if __name__ == "__main__":
    run_main(main)
