"""The versions of environment.py and gym.py, which are part of the keys of caches and of recorded episodes.

Change one only if the same seed now gives another episode: a user's recordings are then made again. Any new string
will do. The first ones are long, because they are the texts that the two files had when their keys were first stored.
"""

import gzip
import json
from pathlib import Path

FIRST = json.loads(gzip.decompress(Path(__file__).with_suffix(".json.gz").read_bytes()))
ENVIRONMENT: str = FIRST["environment"]
GYM: str = FIRST["gym"]
