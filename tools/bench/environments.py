"""Other projects' packages, each in an environment of its own."""

import os
import site
import subprocess
import sys
from pathlib import Path
from typing import Any

from support.errors import require
from support.storage.files import write_text

CONTROL_SUITE = ["dm_control==1.0.54", "mujoco==4.2.0"]
UNDECLARED = ["opencv-python-headless", "imageio", "shapely"]  # which stable-worldmodel imports
PEERS = {
    "control-suite": CONTROL_SUITE,
    "dreamer4": ["dreamer4==0.20.2"],
    "gym-pusht": ["gym-pusht==0.1.8"],
    "lerobot": ["lerobot==0.4.4"],
    "metaworld": ["metaworld==3.1.2"],
    "stable-worldmodel": ["stable-worldmodel==0.1.1", *CONTROL_SUITE, *UNDECLARED, "safetensors"],
    "transformers": ["transformers==5.27.1"],
}


def environment() -> dict[str, str]:
    """For a process that imports flatworld's modules, from any folder and with any Python."""
    paths = [str(Path(__file__).resolve().parents[2])]
    if os.environ.get("PYTHONPATH"):
        paths.append(os.environ["PYTHONPATH"])
    defaults = {"MUJOCO_GL": "egl"} if sys.platform == "linux" else {}  # which needs no screen
    return defaults | dict(os.environ, PYTHONPATH=os.pathsep.join(paths), PYTHONUNBUFFERED="1")


def call(*words: Any, **variables: str) -> str:
    """Returns what it printed."""
    done = subprocess.run(list(map(str, words)), env=environment() | variables, capture_output=True, text=True)
    require(not done.returncode, f"{' '.join(map(str, words[:4]))} failed:\n{(done.stdout + done.stderr)[-2000:]}")
    return done.stdout


def show(*words: Any, **variables: str) -> None:
    """For a command that takes long: what it prints goes straight to the user."""
    done = subprocess.run(list(map(str, words)), env=environment() | variables)
    require(not done.returncode, f"{' '.join(map(str, words[:4]))} failed, with status {done.returncode}")


def peer_python(name: str, root: str | Path) -> str:
    """A Python with this peer's packages. It sees ours behind its own, so both sides run one torch where they can."""
    packages = PEERS[name]
    folder = Path(root, name)
    python = folder / "bin/python"
    installed = folder / "installed"
    if not (installed.exists() and installed.read_text().split() == packages):
        print(f"installing {packages[0]} into {folder}", flush=True)
        call(sys.executable, "-m", "venv", folder)
        if name != "lerobot":  # lerobot pins an older torch
            write_text(next(folder.glob("lib/*/site-packages")) / "ours.pth", "\n".join(site.getsitepackages()))
        call(python, "-m", "pip", "install", *packages)
        write_text(installed, "\n".join(packages))
    return str(python)
