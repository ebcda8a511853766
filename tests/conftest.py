import os
import re
from argparse import Namespace

os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ |= {"CUDA_VISIBLE_DEVICES": ""}  # the same bits are promised on the CPU
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of the many processes compiles every module again
startup = os.path.join(os.path.dirname(__file__), "startup")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
for variable in list(os.environ):
    if re.fullmatch(
        r"SLURM_.*|DATA_ROOT|OUTPUT_DIR|CACHE_DIR|NUM_GPUS|NNODES|NODE_RANK|PRESET|MASTER_.*|WANDB_PROJECT", variable
    ):
        del os.environ[variable]

import pytest  # noqa: E402
import torch  # noqa: E402
from helpers import SMALL, run  # noqa: E402
from hypothesis import settings  # noqa: E402

import data  # noqa: E402
from sources import open_as_asked  # noqa: E402

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory, cache_dir):
    """A briefly trained tokenizer's checkpoint."""
    out = tmp_path_factory.mktemp("tokenizer")
    run(
        "train_tokenizer.py",
        *SMALL["tokenizer"].split(),
        "--max_steps=30",
        "--eval_batches=1",
        "--out",
        out,
        "--cache",
        cache_dir,
    )
    return out / "best.pt"


@pytest.fixture(scope="session")
def small(cache_dir, tokenizer):
    """The flags of a run that takes a moment."""

    def flags(stage):
        common = "--max_steps 6 --batch_size 4 --eval_batches 1 --log_every 1 --warmup_steps 2"
        words = [*SMALL[stage].split(), *common.split(), "--cache", cache_dir]
        if stage == "ctrlworld":
            words += ["--vae", tokenizer]
        return words

    return flags


@pytest.fixture(scope="session")
def train(small):
    return lambda stage, out, *words, **options: run(
        f"train_{stage}.py", *small(stage), "--out", out, *words, **options
    )


@pytest.fixture(scope="session")
def world_model(tmp_path_factory, train):
    out = tmp_path_factory.mktemp("runs") / "ctrlworld"
    train("ctrlworld", out)
    return out


@pytest.fixture
def cached(tmp_path):
    """Builds the frame cache of a dataset."""

    def build(path, size=(32, 32), cameras=(), action_keys=(), codec=None, **flags):
        defaults = {"cache": tmp_path / "cache", "frame_stride": 1, "fit": "crop", "max_episodes": 0, "min_usable": 0.5}
        args = Namespace(**defaults | flags, cameras=cameras, action_keys=action_keys)
        return data.EpisodeCache(open_as_asked(str(path), args), args, size, codec).prepare()

    return build
