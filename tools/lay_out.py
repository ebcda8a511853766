"""Lay flatworld's scripts out in a new folder, to edit them there.

flatworld copy DIR
"""

import shutil
from pathlib import Path

from support import flags
from support.errors import require, run_main
from support.files import ROOT, make_folder

FILES = ["run.sh", "pyproject.toml", "LICENSE", "data.py", "model.py", "optim.py"]
TRAINERS = ["train_tokenizer.py", "train_ctrlworld.py", "train_jepa.py", "train_moe.py"]
FOLDERS = ["parts", "sources", "support", "tools"]


def main() -> None:
    parser = flags.ArgumentParser(__doc__, "run.sh copy")
    parser.add_argument("folder", type=flags.path, help="a folder that is empty or does not exist yet")
    target = Path(parser.parse_args().folder)
    is_free = not target.exists() or (target.is_dir() and not any(target.iterdir()))
    require(is_free, f"{target} exists and is not empty")
    make_folder(target, "DIR")
    for name in FILES + TRAINERS:
        shutil.copy(ROOT / name, target)
    for name in FOLDERS:
        shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__", "bench"))
    print(f"The scripts are in {target}. Edit them there, and run `bash run.sh`.")


if __name__ == "__main__":
    run_main(main)
