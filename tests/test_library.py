"""The wheel, installed: as a command, as a package beside a user's own files, and as a copy to edit."""

import inspect
import shutil
import site
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT, edited_copy, run, summary

from parts.episodes import Episode, episodes
from train_ctrlworld import WorldModel
from train_jepa import JEPA
from train_tokenizer import Tokenizer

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
IN_A_WORKER = """
import multiprocessing, torch
from flatworld import WorldModel

def step(world):
    return world.step(torch.ones(1, 2, 2)).numpy()

if __name__ == "__main__":
    for path in ("demo", "out/my_world"):
        world = WorldModel.load(path)
        world.reset(torch.zeros(1, 2, 3, 64, 64))
        step(world)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert (pool.apply(step, [world]) == step(world)).all()
"""
TYPED = """
import flatworld
world = flatworld.WorldModel.load("demo")
reveal_type(world.action_dim)
reveal_type(next(flatworld.episodes("a")).success)
"""


def environment(home, *words):
    """The bin/ of a new one, in which pip has installed this."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home / "env"], check=True)
    (next(home.glob("env/lib/*/site-packages")) / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    subprocess.run([home / "env/bin/python", "-m", "pip", "install", "--no-deps", "--no-index", *words], check=True)
    return home / "env/bin"


@pytest.fixture(scope="module")
def editable(tmp_path_factory):
    return environment(tmp_path_factory.mktemp("editable"), "--no-build-isolation", "-e", ROOT)


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The bin/ of an environment that has the wheel."""
    home = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", home], cwd=ROOT, check=True)
    [wheel] = home.glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"flatworld"}
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if "tools/bench" in name]
    return environment(home, wheel)


@pytest.mark.parametrize("install", ["programs", "editable"])
def test_it_has_a_version_a_check_and_types_and_puts_no_bare_name_on_the_path(install, request, tmp_path):
    folder = request.getfixturevalue(install)

    def printed(*words):
        return subprocess.run(words, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    code = "import flatworld, importlib.util; print('flatworld', flatworld.__version__)"
    code += "; assert not importlib.util.find_spec('optim')"
    assert printed(folder / "flatworld", "--version") == printed(folder / "python", "-c", code)
    assert '"episodes": 2' in printed(folder / "flatworld", "check", "world:push:2", "--json")
    (tmp_path / "typed.py").write_text(TYPED)
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\n[mypy-torch.*,numpy.*]\nfollow_imports = skip\nfollow_imports_for_stubs = true"
    )
    types = printed(folder / "python", "-m", "mypy", "typed.py")
    assert 'int"' in types and 'bool | None"' in types


def test_the_stub_has_the_signatures_of_the_code():
    real = {"WorldModel": WorldModel, "Tokenizer": Tokenizer, "JEPA": JEPA, "Episode": Episode, "episodes": episodes}
    stub = {}
    exec(
        (ROOT / "support/package/editable/flatworld/__init__.pyi")
        .read_text()
        .replace("-> Tokenizer", "")
        .replace("-> JEPA", ""),
        stub,
    )

    def parameters(function):
        return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]

    for name in ("episodes", "Episode"):
        assert parameters(stub[name]) == parameters(real[name])
    for name in ("WorldModel", "Tokenizer", "JEPA"):
        for member in vars(stub[name]):
            if not member.startswith("_") and callable(getattr(stub[name], member)):
                assert parameters(getattr(stub[name], member)) == parameters(getattr(real[name], member))
    declared = {*vars(stub["WorldModel"]), *stub["WorldModel"].__annotations__}
    assert {name for name in dir(WorldModel.load("demo")) if not name.startswith("_")} <= declared


def test_a_world_model_goes_on_in_a_worker_process_and_so_does_a_copys(programs, small, tmp_path):
    run(shutil.copy(ROOT / "train_ctrlworld.py", tmp_path / "my_world.py"), *small("ctrlworld"), cwd=tmp_path)
    (tmp_path / "worker.py").write_text(IN_A_WORKER)
    subprocess.run([programs / "python", "worker.py"], cwd=tmp_path, check=True, timeout=300)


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
