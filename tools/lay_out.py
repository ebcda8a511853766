"""Lay flatworld's scripts out in a new folder, to edit them there.

flatworld copy DIR
"""

import shutil
from pathlib import Path

from support import flags
from support.errors import run_main
from support.storage import scripts
from support.storage.files import ROOT, make_folder, require_new, to_json, write_text

FILES = ["run.sh", "pyproject.toml", "LICENSE", "flatworld.py", "data.py", "model.py", "optim.py"]
TRAINERS = ["train_tokenizer.py", "train_ctrlworld.py", "train_jepa.py", "train_moe.py"]
FOR_DEVELOPERS = ["bench", "demo.py", "pusht.py", "soak.py", "package"]  # the wheel leaves them out too
FOLDERS = ["parts", "sources", "support", "tools"]


def main() -> None:
    parser = flags.ArgumentParser(__doc__, "run.sh copy")
    parser.add_argument("folder", type=flags.path, help="a folder that is empty or does not exist yet")
    target = Path(parser.parse_args().folder)
    require_new(target)
    make_folder(target, "DIR")
    for name in FILES + TRAINERS:
        is_package = name == "flatworld.py" and not (ROOT / name).exists()
        shutil.copy(ROOT / ("__init__.py" if is_package else name), target / name)
    for name in FOLDERS:
        shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__", *FOR_DEVELOPERS))
    write_text(target / scripts.COPIED, to_json(scripts.model_digests(target), indent=2))
    print(f"The scripts are in {target}. Edit them there, and run `bash run.sh`.")


if __name__ == "__main__":
    run_main(main)
