from argparse import Namespace
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from helpers import SHARED, real_data, rows, run, summary
from PIL import Image

import data
import train_tokenizer
from parts.tokenizer.tasks import weigh_tasks
from support import metrics
from support.convert import from_mmbench2
from train_tokenizer import Tokenizer, crookedness

pytestmark = pytest.mark.quick

SIZE = ["--H=32", "--W=32", "--n_latents=4", "--d_model=32"]


def shards(root, **tasks):
    for task, frames in tasks.items():
        (root / task).mkdir(parents=True)
        torch.save(
            {"frames": torch.randint(256, (frames, 3, 32, 32), dtype=torch.uint8)}, root / task / f"{task}_shard0000.pt"
        )
    return root


@pytest.fixture
def random_alexnet(tmp_path):
    import torchvision

    features = torchvision.models.alexnet(num_classes=1).features.state_dict(prefix="features.")
    torch.save(features, tmp_path / "alex.pt")
    return tmp_path / "alex.pt"


@pytest.mark.parametrize("arch", ["anchored", "mmbench2"])
def test_later_frames_never_change_earlier_ones_but_earlier_ones_do_change_later(arch):
    model = Tokenizer(train_tokenizer.parse_args([*SIZE, "--seq_len=4", "--time_every=1", "--arch", arch])).eval()
    clips = torch.rand(2, 11, 3, 32, 32)  # longer than it was built for
    changed = clips.clone()
    changed[:, 5] = torch.rand(3, 32, 32)
    for function in (model.encode, lambda x: model.decode(model.encode(x))):
        before = function(clips)
        after = function(changed)
        assert torch.equal(before[:, :5], after[:, :5])
        assert not torch.allclose(before[:, 6], after[:, 6], atol=1e-6)
        torch.testing.assert_close(function(clips[:, :6]), before[:, :6], atol=1e-4, rtol=0)


def test_floats_up_to_1_and_up_to_255_give_the_latents_of_bytes():
    model = Tokenizer(train_tokenizer.parse_args(SIZE)).eval()
    clips = torch.randint(256, (1, 2, 3, 32, 32), dtype=torch.uint8)
    for floats in (clips / 255, clips.float()):
        torch.testing.assert_close(model.encode(floats), model.encode(clips))


def test_the_full_preset_has_the_published_parameter_count():
    args = train_tokenizer.parse_args(["--preset=full", "--arch=mmbench2"])
    with torch.device("meta"):
        assert sum(p.numel() for p in Tokenizer(args).parameters()) == 101_698_044


@real_data
def test_an_mmbench2_checkpoint_gives_its_stored_outputs_and_exports_unchanged(tmp_path):
    file = SHARED / "mmbench2/tiny_checkpoint.pt"
    expected = np.load(SHARED / "mmbench2/tiny_expected.npz")
    model = Tokenizer.load(file)
    latents = model.encode(torch.tensor(expected["frames"]))
    assert np.abs(latents.numpy() - expected["latents"]).max() < 1e-4
    assert np.abs(model.decode(latents).numpy() - expected["reconstruction"]).max() < 1e-4
    run("train_tokenizer.py", "--smoke", "--init", file, "--lr=0", "--export=again.pt", cwd=tmp_path)
    ours, theirs = (torch.load(path, weights_only=True) for path in (tmp_path / "again.pt", file))
    torch.testing.assert_close(ours["model"], theirs["model"], atol=0, rtol=0)
    assert ours["args"].items() <= theirs["args"].items()


def test_an_export_loads_again_and_trains_on_two_ranks(train, tmp_path):
    train("tokenizer", tmp_path / "a", "--arch=mmbench2", "--export", tmp_path / "out.pt", ranks=2)
    assert from_mmbench2(torch.load(tmp_path / "out.pt", weights_only=True))
    clips = torch.rand(1, 2, 3, 32, 32)
    assert torch.equal(*(Tokenizer.load(tmp_path / name).encode(clips) for name in ("out.pt", "a/latest.pt")))


def test_crookedness_tells_jitter_from_motion_at_any_speed():
    steady = torch.tensor([0.0, 1, 2]).view(1, 3, 1, 1)
    jittery = torch.tensor([0.0, 1, 0]).view(1, 3, 1, 1)
    for speed in (0.1, 0.5):
        assert [crookedness(speed * path) for path in (steady, jittery)] == pytest.approx([0, 2], abs=0.01)


@pytest.mark.parametrize("size", [(6, 7), (40, 33)])
def test_ssim_is_that_of_torchmetrics(size):
    from torchmetrics.functional.image import structural_similarity_index_measure

    first, noise = torch.rand(2, 4, 3, *size, generator=torch.Generator().manual_seed(0))
    second = torch.lerp(first, noise, 0.4)
    theirs = structural_similarity_index_measure(first, second, data_range=1.0, reduction="none")
    torch.testing.assert_close(metrics.ssim(first, second), theirs)


@real_data
def test_lpips_gives_the_published_distances():
    lpips = metrics.LPIPS("alex", SHARED / "lpips/alexnet_features.pt")
    images = [np.array(Image.open(SHARED / f"lpips/ex_{name}.png").convert("RGB")) for name in ("ref", "p0", "p1")]
    images = torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 255
    assert lpips(images[[0, 0]], images[1:]).tolist() == pytest.approx([0.722, 0.138], abs=1e-3)


def test_lpips_has_a_finite_gradient_at_zero_features(random_alexnet):
    lpips = metrics.LPIPS("alex", random_alexnet)
    frames = torch.rand(1, 3, 32, 32, requires_grad=True)
    lpips.parts.net.slice2[1].bias.fill_(-1e3)
    lpips(frames, torch.rand(1, 3, 32, 32)).sum().backward()
    assert frames.grad.isfinite().all()
    assert frames.grad.any()


def test_a_run_with_lpips_normalises_both_terms_at_once(train, tmp_path, random_alexnet):
    train("tokenizer", tmp_path, "--lpips_weight=0.2", "--lpips_weights", random_alexnet, "--unmasked_weight=0")
    second = rows(tmp_path)[1]
    assert 0.3 < second["mse_normalised"] < 2
    assert 0.3 < second["lpips_normalised"] < 2
    assert second["loss"] == pytest.approx(second["mse_normalised"] + 0.2 * second["lpips_normalised"])
    assert "lpips" in summary(tmp_path)["eval"]


def test_without_a_backbone_a_default_goes_on_and_a_request_is_refused(train, tmp_path):
    env = {"TORCH_HOME": str(tmp_path)}
    assert "without LPIPS" in train("tokenizer", tmp_path / "a", "--preset=small", "--max_steps=1", env=env).text
    assert '"lpips_weight": 0.0' in (tmp_path / "a/config.json").read_text()
    train("tokenizer", tmp_path / "b", "--lpips_weight=0.2", env=env, status=2).refused("--lpips_weights")


def test_a_batch_with_nothing_masked_still_trains(train, tmp_path):
    train("tokenizer", tmp_path, "--mae_p_max=0", "--unmasked_weight=0")
    assert rows(tmp_path)[5]["mse"] < 0.7 * rows(tmp_path)[0]["mse"]


@pytest.mark.parametrize(
    "words, shares",
    [
        (["--task_weighting=uniform"], [1 / 3] * 3),
        (["--task_weighting=targeted", "--targeted_tasks=a", "--targeted_alpha=0.8"], [0.8, 0.1, 0.1]),
        (["--task_weighting=targeted", "--targeted_tasks=a,b,c"], [1 / 3] * 3),
        (["--task_weighting=targeted", "--targeted_tasks=b,absent"], [0.25, 0.5, 0.25]),
        ([], [0.1, 0.2, 0.7]),
    ],
)
def test_tasks_are_drawn_in_their_shares(tmp_path, cached, words, shares):
    caches = [cached(shards(tmp_path / "s", a=11, b=21, c=71))]
    windows = data.Windows(caches, data.whole_episodes(caches), 2)
    rng = np.random.default_rng(0)
    if words:
        weigh_tasks(windows, train_tokenizer.parse_args(words))
    counts = Counter(windows.draw(rng).fact("task") for _ in range(4000))
    assert [counts[task] / 4000 for task in "abc"] == pytest.approx(shares, abs=0.03)


def test_the_references_command_line_reports_domains_and_unseen_tasks(tmp_path):
    make = partial(shards, **{"mw-push": 12, "lunarlander-x": 12, "walker": 12})
    make(tmp_path / "data/expert-shards")
    make(tmp_path / "data/val-shards")
    shards(tmp_path / "new", hop=9, run=9)
    reference = """arch=mmbench2
        val_unseen_data_dir=new val_every=1 val_batches=4 seq_len=2 num_workers=2 shard_cache_size=4
        prefetch_factor=2 samples_per_shard=8 val_samples_per_shard=8 task_weighting=uniform targeted_alpha=0.5
        batch_size=2 C=3 patch=8 n_heads=2 depth=1 d_bottleneck=4 dropout=0.05 mlp_ratio=4 time_every=1 mae_p_min=0
        mae_p_max=0.9 lr=1e-4 weight_decay=0.01 max_steps=2 grad_accum=2 grad_clip_enc=1 grad_clip_dec=1 warmup_steps=0
        lpips_weight=0 lpips_frac=0.5 lpips_net=vgg log_every=1 print_every=1 viz_every=1 viz_max_items=2 viz_max_T=2
        wandb_run_name=a wandb_entity=b ckpt-dir=run save_every=1 resume=auto seed=1 compile=false"""
    done = run("train_tokenizer.py", *SIZE, *(f"--{word}" for word in reference.split()), cwd=tmp_path)
    assert "--shard_cache_size has no effect" in done.text
    expected = {f"domain/{name}/psnr" for name in ("metaworld", "box2d", "val-shards")}
    assert expected | {"unseen/psnr", "unseen/hop/psnr", "unseen/run/psnr"} <= summary(tmp_path / "run")["eval"].keys()
    train, val = (Image.open(tmp_path / f"run/samples/{name}_0000002.png") for name in ("train", "val"))
    assert train.height * val.width == 2 * val.height * train.width  # four rows, and two


def test_a_short_run_beats_the_mean_image(train, tmp_path):
    train("tokenizer", tmp_path, "--max_steps=250", "--batch_size=8", "--eval_batches=4")
    scores = summary(tmp_path)["eval"]
    assert scores["psnr"] > scores["psnr_mean_image"] + 2


def test_a_shifted_frames_offset_is_how_far_its_keypoints_move():
    args = Namespace(shift=4, height=24, width=40, d_bottleneck=3, patch=1)
    clip = np.zeros((50, 3, 24, 40), np.uint8)
    clip[:, :, 10, 25] = 1
    sample = train_tokenizer.shift_frames(clip, args, np.random.default_rng(0))
    centres = train_tokenizer.cell_centres(args).T.numpy()
    before, after = (frames[:, 0].reshape(50, -1) @ centres for frames in (clip, sample["shifted"]))
    np.testing.assert_allclose(after - sample["offsets"][:, 0, :2], before, atol=1e-6)
    assert np.ptp(after, axis=0) == pytest.approx([2 * 8 / 40, 2 * 8 / 24]) and not sample["offsets"][..., 2].any()
