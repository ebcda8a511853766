"""conftest.py puts this on PYTHONPATH. The tests start hundreds of Pythons, each of which imports torch.

A third of that time goes to the garbage collector, which looks through torch's objects again and again.
"""

import atexit
import gc

gc.set_threshold(100_000, 20, 100)
atexit.register(gc.freeze)
