"""Benchmarks: `bash run.sh bench` beside the peers, and `python -m tools.bench.caches` for datasets at scale."""

import os
from pathlib import Path


def environment() -> dict[str, str]:
    """For a process that imports flatworld's modules, from any folder and with any Python."""
    paths = [str(Path(__file__).resolve().parents[2])]
    if os.environ.get("PYTHONPATH"):
        paths.append(os.environ["PYTHONPATH"])
    return dict(os.environ, PYTHONPATH=os.pathsep.join(paths), PYTHONUNBUFFERED="1")
