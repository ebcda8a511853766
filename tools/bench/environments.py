"""Other projects' packages, each in an environment of its own."""

import os
import site
import subprocess
import sys
from pathlib import Path
from typing import Any

from support.errors import require
from support.storage.files import write_text


def environment() -> dict[str, str]:
    """For a process that imports flatworld's modules, from any folder and with any Python."""
    paths = [str(Path(__file__).resolve().parents[2])]
    if os.environ.get("PYTHONPATH"):
        paths.append(os.environ["PYTHONPATH"])
    return dict(os.environ, PYTHONPATH=os.pathsep.join(paths), PYTHONUNBUFFERED="1")


def call(*words: Any, **variables: str) -> str:
    """Returns what it printed."""
    done = subprocess.run(list(map(str, words)), env=environment() | variables, capture_output=True, text=True)
    require(not done.returncode, f"{' '.join(map(str, words[:4]))} failed:\n{(done.stdout + done.stderr)[-2000:]}")
    return done.stdout


def peer_python(packages: list[str], root: str | Path, name: str = "") -> str:
    """A Python with these packages. It sees ours behind its own, so both sides run one torch where they can."""
    folder = Path(root, name or packages[0])
    python = folder / "bin/python"
    if not (folder / "installed").exists():
        print(f"installing {packages[0]} into {folder}", flush=True)
        call(sys.executable, "-m", "venv", folder)
        if packages != ["lerobot"]:  # lerobot pins an older torch
            write_text(next(folder.glob("lib/*/site-packages")) / "ours.pth", "\n".join(site.getsitepackages()))
        call(python, "-m", "pip", "install", *packages)
        (folder / "installed").touch()
    return str(python)
