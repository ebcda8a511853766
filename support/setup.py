"""Set-up, with the standard library alone: prints a Python that has the dependencies, making .venv if it has to."""

import fcntl
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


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


def main(extras: list[str]) -> int:
    only_check = "--check" in extras
    extras = [extra for extra in extras if extra != "--check"]
    if all(is_met(requirement) for requirement in requirements(extras)):
        print(sys.executable)
        return 0
    if only_check:
        return 1
    python = ROOT / ".venv/bin/python"
    check = [str(python), "-P", __file__, "--check", *extras]
    try:
        (ROOT / ".venv").mkdir(exist_ok=True)
        with open(ROOT / ".venv/setup.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # nodes that share this folder install once
            if not (ROOT / ".venv/installed").exists() or not python.exists() or subprocess.call(check):
                print(f"installing the dependencies into {ROOT / '.venv'}", file=sys.stderr)
                if not python.with_name("pip").exists():
                    subprocess.check_call([sys.executable, "-m", "venv", str(ROOT / ".venv")], stdout=sys.stderr)
                subprocess.check_call([str(python), "-m", "pip", "install", *requirements(extras)], stdout=sys.stderr)
                (ROOT / ".venv/installed").touch()
                return subprocess.call(check)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"error: set-up failed ({error}). Run it again, or use a Python that has the packages.", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
