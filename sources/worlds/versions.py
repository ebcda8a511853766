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
# A built-in world's key is a hash of its files, so that an edit to one makes new caches. These texts make the same
# episodes as those under which users have stored caches.
SAME_EPISODES = {
    "e245359a2d0c5824": "c5ad9d8c54b4442d",  # push
    "81cedc62c1ce5bcb": "effeee96a9d79372",  # push_keys
    "4909073e910954a2": "ac7d54f4e3635146",  # tworoom
    "f21383d7d3b52cc2": "ed1eae900b6106a9",  # maze
    "36713bb827664dfe": "fcba1b591d65b76c",  # physics
}
