"""The `flatworld` command of an installed wheel: the packaged run.sh, with this interpreter."""

import os
import sys
from pathlib import Path


def main() -> None:
    script = Path(__file__).resolve().parents[2] / "run.sh"
    os.execvpe("bash", ["bash", str(script), *sys.argv[1:]], os.environ | {"PYTHON": sys.executable})
