import functools
import os
from argparse import Namespace

os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ |= {"CUDA_VISIBLE_DEVICES": ""}  # the same bits are promised on the CPU
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of the many processes compiles every module again
startup = os.path.join(os.path.dirname(__file__), "startup")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
OURS = (
    "DATA_ROOT OUTPUT_DIR CACHE_DIR NUM_GPUS NNODES NODE_RANK PRESET ENV_FILE CONFIG VAE TEXT_ENCODER WAN22_CKPT_DIR LR"
)
OURS += " LPIPS_WEIGHTS REQUIRE_FORCE MAX_STEPS SAVE_STEPS PER_DEVICE_BATCH WANDB_PROJECT WANDB_RUN_NAME"
for variable in list(os.environ):
    if variable in OURS.split() or variable.startswith(("SLURM_", "MASTER_", "FACT_", "VIDEO_")):
        del os.environ[variable]

import pytest  # noqa: E402
import torch  # noqa: E402
from helpers import SMALL, run  # noqa: E402
from hypothesis import settings  # noqa: E402

import data  # noqa: E402
from sources import open_as_asked  # noqa: E402

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def away_from_the_users_files(tmp_path_factory):
    """A command that names no --out or --cache uses out/ and cache/ where it stands."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("cwd"))
        patch.setenv("TORCH_HOME", str(tmp_path_factory.mktemp("torch")))
        yield


@pytest.fixture(autouse=True)
def seeded(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def codec_for(tmp_path_factory, cache_dir):
    """A briefly trained tokenizer's checkpoint."""

    @functools.cache
    def trained(stage):
        out = tmp_path_factory.mktemp("tokenizer")
        words = [*SMALL[stage].split(), "--max_steps=30", "--eval_batches=1", "--out", out, "--cache", cache_dir]
        run("train_tokenizer.py", *words)
        return out / "best.pt"

    return trained


@pytest.fixture(scope="session")
def tokenizer(codec_for):
    return codec_for("tokenizer")


@pytest.fixture(scope="session")
def small(cache_dir, codec_for):
    """The flags of a run that takes a moment."""

    def flags(stage):
        common = "--max_steps 6 --batch_size 4 --eval_batches 1 --log_every 1 --warmup_steps 2"
        words = [*SMALL[stage].split(), *common.split(), "--cache", cache_dir]
        if stage.startswith("ctrlworld"):
            words += ["--vae", codec_for("tokenizer/points" if stage == "ctrlworld/mlp" else "tokenizer")]
        return words

    return flags


@pytest.fixture(scope="session")
def train(small):
    return lambda stage, out, *words, **options: run(
        f"train_{stage.partition('/')[0]}.py", *small(stage), "--out", out, *words, **options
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
