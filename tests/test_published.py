"""What a GPU user gets: the published models and values, and what would fail only on many ranks."""

from argparse import Namespace

import numpy as np
import pytest
import torch
from helpers import run, run_sh
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

import data
import train_ctrlworld
import train_jepa
import train_tokenizer
from parts.jepa.actions import noise_correlation
from parts.trials.starts import open_run
from support import checkpoints, hardware
from support.errors import InputError
from support.video import as_png


@pytest.mark.parametrize("preset", ["small", "full"])
def test_above_tiny_the_models_are_the_transformers_at_the_codecs_size(preset, tmp_path):
    args = train_tokenizer.parse_args([f"--preset={preset}", "--d_model=16", "--depth=1"])
    assert args.arch == "anchored"
    weights = train_tokenizer.Tokenizer(args).state_dict()
    checkpoints.write(tmp_path / "t.pt", checkpoints.Checkpoint("tokenizer", 0, weights, vars(args)).to_dict())
    world = train_ctrlworld.parse_args([f"--preset={preset}", f"--vae={tmp_path}/t.pt"])
    assert (world.backbone, world.height, world.width) == ("dit", args.height, args.width)
    assert train_ctrlworld.parse_args(["--preset=tiny", "--vae=owner/name"]).height >= 144


def test_the_full_tokenizers_optimizer_is_torchs_adamw_as_mmbench2_calls_it(train, tmp_path):
    same_as_torch = """
import copy, optim, torch
step = optim.MuonAdamW.step
def checked(self):
    ours = [weight for group in self.param_groups for weight in group["params"] if weight.grad is not None]
    if not hasattr(self, "theirs"):
        self.theirs = torch.optim.AdamW(copy.deepcopy(ours), lr=0.1, weight_decay=0.01)
    theirs = self.theirs.param_groups[0]["params"]
    for our, their in zip(ours, theirs):
        their.grad = our.grad.clone()
    step(self)
    self.theirs.step()
    torch.testing.assert_close(ours, theirs)
optim.MuonAdamW.step = checked
"""
    words = ["--preset=full", "--patch=8", "--depth=1", "--n_heads=2", "--seq_len=2", "--lpips_weight=0", "--lr=0.1"]
    train("tokenizer", tmp_path, *words, "--warmup_steps=0", "--max_steps=3", prelude=same_as_torch)


def test_targeted_weighting_needs_a_task_that_is_there(train, tmp_path):
    train("tokenizer", tmp_path, "--task_weighting=targeted", status=2).refused("needs --targeted_tasks")
    train("tokenizer", tmp_path, "--task_weighting=targeted", "--targeted_tasks=x", status=2).refused("none of")


def test_the_references_variables_name_the_data_and_the_cache(tmp_path):
    run_sh("jepa", "--smoke", "--cache_only", cwd=tmp_path, TREX_DATA_ROOT="world:maze:6", FACT_CACHE_DIR="theirs")
    assert list(tmp_path.glob("theirs/world-maze-frames-*/index.json"))


def test_a_rollout_keeps_its_first_frame_in_the_history_however_it_is_stepped(world_model, monkeypatch):
    _, world, [start] = open_run(str(world_model), "cpu")
    contexts = []
    sample_chunk = train_ctrlworld.sample_chunk
    monkeypatch.setattr(
        train_ctrlworld, "sample_chunk", lambda *words: contexts.append(words[1]) or sample_chunk(*words)
    )
    start.reset(world, "")
    for _ in range(3):
        world.step(np.ones((1, 6 * world.actions_per_latent, 2)), decode=False)
    assert all(context[:, 0].equal(contexts[0][:, -1]) for context in contexts)
    assert not contexts[-1][:, -1].equal(contexts[0][:, -1])


def test_a_run_shows_its_codecs_round_trip(train, tmp_path):
    train("ctrlworld/mlp", tmp_path, "--vae=demo", "--smoke")
    truth, decoded = np.split(np.asarray(Image.open(tmp_path / "samples/codec_0000000.png"), float), 2)
    assert 0 < np.abs(truth - decoded).mean() < np.abs(truth - truth.mean((0, 1))).mean() / 2


@pytest.mark.parametrize("geometry", ["hyperbolic", "euclidean"])
def test_the_contrastive_term_holds_no_tensor_of_every_pairs_difference(geometry):
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    model = train_jepa.JEPA(train_jepa.parse_args([f"--geometry={geometry}"]), 2)
    guesses, targets = torch.randn(2, 50, 32).requires_grad_() / 5
    with Sizes():
        loss, _ = train_jepa.contrastive(model, guesses, targets)
        loss.backward()
    assert max(sizes) <= 2 * 50 * 50
    logits = model.distance(guesses[:, None], targets) / -model.args.temperature
    expected = torch.nn.functional.cross_entropy(torch.cat([logits, logits.T]), torch.arange(50).repeat(2))
    torch.testing.assert_close(loss, expected)


@pytest.mark.parametrize(
    ("capability", "builds", "lacks"),
    [
        ((8, 9), "sm_80 sm_86 sm_90", False),
        ((10, 0), "sm_80 sm_86 sm_90", True),
        ((10, 0), "sm_90 compute_90", False),
        ((10, 3), "sm_100a", True),
        ((9, 4), "gfx942", False),
    ],
)
def test_a_gpu_that_is_too_new_for_its_torch_is_told_from_one_that_is_not(capability, builds, lacks, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", builds.split)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    assert hardware.lacks_kernels() == lacks


def test_no_rank_waits_in_a_collective_for_the_text_cache_or_loads_an_encoder_in_vain(tmp_path, monkeypatch):
    monkeypatch.setattr("support.ranks.on_first", None)
    args = Namespace(cache=tmp_path)
    first = data.TextCache(["a", "bb"], "lengths", args, lambda: lambda texts: np.float32([[len(t)] for t in texts]))
    assert first.prepare()("bb") == 2
    assert data.TextCache(["a", "bb"], "lengths", args, None).prepare()("a") == 1


def test_lance_is_never_streamed_by_forked_workers(tmp_path):
    import lance
    import pyarrow

    table = {"episode_idx": [0, 0], "pixels": [as_png(np.zeros((16, 16, 3), np.uint8))] * 2, "action": [[1.0], [2.0]]}
    lance.write_dataset(pyarrow.table(table), tmp_path / "a.lance")
    args = train_jepa.parse_args(["--stream_frames"])
    data.open_sources(args, [str(tmp_path / "a.lance")])
    assert args.worker_processes is False
    with pytest.raises(InputError, match="--worker_processes"):
        data.open_sources(train_jepa.parse_args(["--stream_frames", "--worker_processes"]), [str(tmp_path / "a.lance")])


def test_the_planners_noise_is_smooth_only_where_actions_are_places(cached, tmp_path):
    (tmp_path / "d").mkdir()
    for number in range(4):
        places = np.random.default_rng(number).normal(size=(300, 2)).cumsum(0)
        np.savez(tmp_path / f"d/{number}.npz", pixels=np.zeros((300, 16, 16, 3), np.uint8), action=places)
    run("train_jepa.py", "--data=d", "--smoke", cwd=tmp_path)
    assert train_jepa.JEPA.load(tmp_path / "out/jepa-smoke").args.cem_correlation == 0.98
    for world in ("push", "tworoom", "maze"):
        caches = [cached(f"world:{world}:6", frame_stride=5)]
        assert noise_correlation(data.Windows(caches, data.whole_episodes(caches), 2)) == 0
