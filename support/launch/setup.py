"""Set-up, with the standard library alone: prints a Python that has the dependencies, making .venv if it has to."""

import fcntl
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from support.launch import gpus  # noqa: E402

VENV = ROOT / ".venv"


def requirements(extras: list[str]) -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return project["dependencies"] + [item for extra in extras for item in project["optional-dependencies"][extra]]


def version_numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


def is_met(requirement: str) -> bool:
    name, _, least = requirement.partition(">=")
    try:
        version = metadata.version(name)
    except metadata.PackageNotFoundError:
        return False
    return version_numbers(version) >= version_numbers(least)


def needs_other_torch(index: str) -> bool:
    """Whether .venv's torch is not from where the GPUs need it to be. Without GPUs, as on a login node, any does."""
    note = VENV / "torch_index"
    return bool(index) and not (note.exists() and note.read_text() == index)


def install_torch(python: Path, index: str) -> None:
    """If it fails, PyPI's still serves the CPU, and a trainer names the remedy."""
    print(f"this machine needs the torch in {index}", file=sys.stderr)
    if subprocess.call([str(python), *gpus.pip_words(index)], stdout=sys.stderr):
        print(f"WARNING: torch could not be installed from {index}", file=sys.stderr)
    else:
        (VENV / "torch_index").write_text(index)


def main(extras: list[str]) -> int:
    only_check = "--check" in extras
    extras = [extra for extra in extras if extra != "--check"]
    is_ready = all(is_met(requirement) for requirement in requirements(extras))
    if is_ready and (only_check or Path(sys.prefix).resolve() != VENV.resolve()):
        print(sys.executable)
        return 0
    if only_check:
        return 1
    index = gpus.index_for([] if gpus.are_hidden() else gpus.listed())
    if is_ready and not needs_other_torch(index):
        print(sys.executable)
        return 0
    python = VENV / "bin/python"
    check = [str(python), "-P", __file__, "--check", *extras]
    try:
        VENV.mkdir(exist_ok=True)
        with open(VENV / "setup.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # nodes that share this folder install once
            is_whole = (VENV / "installed").exists() and python.exists()
            if not is_whole or needs_other_torch(index) or subprocess.call(check):
                print(f"installing the dependencies into {VENV}", file=sys.stderr)
                (VENV / "installed").unlink(missing_ok=True)
                if not python.with_name("pip").exists():
                    subprocess.check_call([sys.executable, "-m", "venv", str(VENV)], stdout=sys.stderr)
                if needs_other_torch(index):
                    install_torch(python, index)
                subprocess.check_call([str(python), "-m", "pip", "install", *requirements(extras)], stdout=sys.stderr)
                (VENV / "installed").touch()
                return subprocess.call(check)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"error: set-up failed ({error}). Run it again, or use a Python that has the packages.", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
