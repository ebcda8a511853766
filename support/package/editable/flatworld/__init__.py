"""`pip install -e` puts only this folder on the path, so that our bare names, such as `data`, stay off it."""

import importlib.util
import sys
from pathlib import Path

spec = importlib.util.spec_from_file_location(__name__, Path(__file__).resolve().parents[4] / "flatworld.py")
assert spec and spec.loader
sys.modules[__name__] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[__name__])
