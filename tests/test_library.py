"""The wheel, installed: as a command, as a package beside a user's own files, and as a copy to edit."""

import site
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT, edited_copy, run, summary

pytestmark = pytest.mark.xdist_group("wheel")

AS_A_LIBRARY = """
import sys
import data, model, tools  # the user's own
path, before = list(sys.path), dict(sys.modules)
import flatworld
assert "torch" not in sys.modules

import gymnasium, torch
from flatworld import JEPA, Tokenizer, WorldModel
world = WorldModel.load("demo")
env = gymnasium.make("flatworld:flatworld/World-v0", run="demo", starts=2)
first, _ = env.reset(seed=0)
assert (env.step([1, 0])[0] != first).any()
assert type(env.unwrapped.episodes.model) is WorldModel
assert Tokenizer.load("demo").encode(torch.zeros(1, 1, 3, 64, 64)).shape == (1, 1, 12, 3)
assert type(JEPA.load("out/my_jepa")) is not JEPA and type(JEPA.load("out/my_jepa")).is_mine

assert sys.path == path
assert all(sys.modules[name] is module for name, module in before.items())
assert not {"optim", "parts", "sources", "support", "train_jepa", "train_ctrlworld", "tools.env"} & sys.modules.keys()
assert data.owner == model.owner == tools.owner == "user"
"""


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The bin/ of an environment that has the wheel."""
    home = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", home], cwd=ROOT, check=True)
    [wheel] = home.glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"flatworld"}
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home / "env"], check=True)
    (next(home.glob("env/lib/*/site-packages")) / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    subprocess.run([home / "env/bin/python", "-m", "pip", "install", "--no-deps", "--no-index", wheel], check=True)
    assert not list(home.glob("env/**/tools/bench"))
    return home / "env/bin"


def test_it_is_imported_beside_a_users_own_files_and_leaves_them_alone(programs, small, tmp_path):
    mark = ("class JEPA(nn.Module):\n", "class JEPA(nn.Module):\n    is_mine = True\n")
    run(edited_copy(ROOT / "train_jepa.py", tmp_path / "my_jepa.py", mark), *small("jepa"), cwd=tmp_path)
    (tmp_path / "tools").mkdir()
    for name in ("data.py", "model.py", "tools/__init__.py"):
        (tmp_path / name).write_text("owner = 'user'")
    subprocess.run([programs / "python", "-c", AS_A_LIBRARY], cwd=tmp_path, check=True)
    subprocess.run([programs / "flatworld", "report", "out/my_jepa", "--to=report.html"], cwd=tmp_path, check=True)
    assert (tmp_path / "report.html").exists()


def test_a_copys_checkpoint_loads_in_its_folder_and_elsewhere_says_how(programs, tmp_path):
    subprocess.run([programs / "flatworld", "copy", "mine"], cwd=tmp_path, check=True)
    mine = tmp_path / "mine"
    assert {file.name: file.read_text() for file in mine.glob("*.py")} == {
        file.name: file.read_text() for file in ROOT.glob("*.py")
    }
    assert (mine / "tools/play/play.html").exists()
    edited_copy(mine / "model.py", mine / "model.py", ("class SwiGLU(", "IS_MINE = True\n\n\nclass SwiGLU("))
    subprocess.run([programs / "python", "train_jepa.py", "--smoke"], cwd=mine, check=True)
    assert summary(mine / "out/jepa-smoke")["status"] == "done"

    load = f"import flatworld; flatworld.JEPA.load({str(mine / 'out/jepa-smoke')!r}); assert flatworld.model.IS_MINE"
    subprocess.run([programs / "python", "-c", load], cwd=mine, check=True)
    outside = subprocess.run([programs / "python", "-c", load], cwd=tmp_path, capture_output=True, text=True)
    assert "with edits to model.py. Run `bash run.sh` or Python in that copy's folder" in outside.stderr
