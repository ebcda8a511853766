"""Import this before torch, whose OpenMP reads its settings as it loads.

A thread that waits for the others spins before it sleeps, by default for 300,000 turns. On busy cores it then holds the
very core that they need, at each of a step's thousands of operations. docs/speed.md has the measurements.
"""

import os

if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
