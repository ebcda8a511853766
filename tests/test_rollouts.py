"""Latents that are points, training through a model's own frames, and the measures of a long rollout."""

import csv
from argparse import Namespace

import av
import numpy as np
import pytest
import torch
from helpers import constants, download, lerobot_v2, losses, run, summary, write_hdf5
from PIL import Image, ImageFilter

import data
import train_ctrlworld
import train_tokenizer
from optim import update_average
from parts.legacy.pictures import with_detail
from parts.trials.starts import open_run
from sources import open_source
from support import checkpoints
from support.checkpoints import DEMO
from support.dino import Dino
from train_ctrlworld import WorldModel
from train_tokenizer import PointEncoder, Tokenizer, motion_weights

STATE = np.array([100, 400, 300, 200, 0.7], np.float32)
MLP = ["--backbone=mlp", "--train_chunks=4", "--unroll=2"]


def test_a_point_is_where_its_map_peaks():
    args = train_tokenizer.parse_args(["--arch=points", "--height=32", "--width=64", "--n_latents=1"])
    encoder = PointEncoder(args)
    maps = torch.zeros(1, 2, 8, 16)
    maps[0, 0, 2, 12] = 1
    maps[0, 1, 2, 12] = 2
    encoder.point_head.register_forward_hook(lambda *_: maps)
    point = encoder(torch.rand(1, 1, 8 * 16, 48)).flatten()
    assert point.tolist() == pytest.approx([12.5 / 8 - 1, 2.5 / 4 - 1, np.tanh(0.5)], abs=1e-4)


def test_the_background_is_the_scene_without_what_moves_through_it(tmp_path, cached):
    scene = np.random.default_rng(0).integers(200, size=(16, 16, 3))
    pixels = np.tile(scene, (16, 1, 1, 1))
    pixels[np.arange(16), np.arange(16)] = 255  # a line sweeps down
    write_hdf5(tmp_path / "a.h5", pixels, np.ones((16, 1)), [16])
    caches = [cached(tmp_path / "a.h5", (16, 16))]
    background = data.median_image(data.Windows(caches, data.whole_episodes(caches), 2))
    assert background.mul(255).round().permute(1, 2, 0).tolist() == scene.tolist()


def test_the_backbone_follows_the_codec(tmp_path, tokenizer):
    def backbone(*words):
        return train_ctrlworld.parse_args([*words, f"--out={tmp_path}/w"]).backbone

    assert backbone(f"--vae={DEMO}") == "mlp"
    for word in ("--stored_latents", f"--vae={tokenizer}", "--vae=owner/name"):
        assert backbone(f"--vae={DEMO}", word) == "dit"
    assert backbone(f"--vae={DEMO}", "--svd_model_path=owner/name") == "svd"


def test_detail_comes_back_exactly_where_nothing_has_changed_and_not_where_something_has():
    start = torch.rand(1, 1, 1, 3, 64, 64)
    decoded = torch.full_like(start, 0.1)
    frames = decoded.clone()
    frames[..., 32:] = 0.9
    shown = with_detail(frames, start, decoded, 0.1)
    torch.testing.assert_close(shown[..., :30], start[..., :30])
    torch.testing.assert_close(shown[..., 34:], frames[..., 34:], atol=1e-3, rtol=0)


def test_a_codec_that_cannot_beat_copying_is_named_before_training(train, tmp_path):
    """One scene never changes, so copying is perfect. The other flickers, so that even a poor codec beats it."""
    frames = {"still": np.random.default_rng(0).integers(256, size=(32, 32, 3)), "flicker": np.arange(60) % 2 * 255}
    frames["flicker"] = frames["flicker"][:, None, None, None]
    for name, pixels in frames.items():
        write_hdf5(tmp_path / f"{name}.h5", np.broadcast_to(pixels, (60, 32, 32, 3)), np.ones((60, 2)), [20] * 3)
    done = train("ctrlworld", tmp_path / "w", "--data", *tmp_path.glob("*.h5"), "--frame_stride=1")
    assert done.text.index("WARNING: on still, a perfect world model would score") < done.text.index("held-out scores")
    assert "WARNING: on flicker" not in done.text


def test_the_demo_model_is_small_names_no_path_and_keeps_things_whole(tmp_path, monkeypatch):
    assert DEMO.stat().st_size < 4e6
    saved = checkpoints.load(DEMO)
    flag_values = [*saved.args.values(), *saved.extra["codec"]["tokenizer"]["args"].values()]
    assert not [value for value in flag_values if "/" in str(value) and value != "facebook/dinov2-small"]

    monkeypatch.chdir(tmp_path)
    _, model, starts = open_run("demo", "cpu", limit=16)
    measures = []
    for start in starts:
        cache = start.window.cache
        start.reset(model, start.instruction)
        last = model.step(start.actions()[None])[0, -1].numpy()
        measures.append(cache.source.measure(last, cache.state(start.window.episode)[-1]))
    assert np.mean([item["whole"] for item in measures]) >= 0.9
    assert np.median([item["disc_error_px"] for item in measures]) < 24
    assert np.mean([item["block_iou"] for item in measures]) > 0.5


def test_the_default_stages_make_a_demo_that_predicts_what_its_run_does(tmp_path):
    for stage in ("tokenizer", "ctrlworld"):
        run(f"train_{stage}.py", "--smoke", "--max_steps=4", cwd=tmp_path)
    run("tools/demo.py", "out/ctrlworld-smoke", "--model=demo.pt", "--picture=demo.gif", cwd=tmp_path)
    assert Image.open(tmp_path / "demo.gif").n_frames > 30
    rollouts = []
    for file in ("demo.pt", "out/ctrlworld-smoke/best.pt"):
        world = WorldModel.load(tmp_path / file)
        world.trained.drawer.kept = None  # the demo keeps no frames
        world.reset(open_source("world:push:1").render(STATE, 64, 64)[None])
        rollouts.append(world.step(np.ones((1, 8, 2))).int())
        assert world.trained.args.backbone == "mlp"
    assert (rollouts[0] - rollouts[1]).abs().max() <= 1


def test_points_take_each_frame_alone_at_any_size_and_in_bf16():
    model = Tokenizer(train_tokenizer.parse_args(["--arch=points", "--height=20", "--width=28"])).eval()
    clips = torch.rand(2, 3, 3, 20, 28)
    latents = model.encode(clips)
    torch.testing.assert_close(model.encode(clips[1:, 2:]), latents[1:, 2:], atol=1e-5, rtol=0)
    with torch.autocast("cpu", torch.bfloat16):
        assert model.encode(clips).dtype == torch.float32  # bf16 could not hold a place to a fraction of a pixel
        assert model.decode(latents).shape == clips.shape


@pytest.mark.parametrize("moving", [8, 64])
def test_what_moves_gets_about_the_same_share_of_the_loss_however_small_it_is(moving):
    target = torch.zeros(1, 2, 256, 48)
    target[0, 1, :moving] = 1
    weights = motion_weights(target, 1.0).flatten()
    assert weights.mean() == pytest.approx(1)
    assert 0.4 < weights[:moving].sum() / weights.sum() < 0.65


def test_a_small_still_object_weighs_about_as_much_as_a_large_one_and_draws_a_point():
    background = torch.randint(100, (1, 3, 64, 64), dtype=torch.uint8)
    clips = background[:, None].repeat(1, 2, 1, 1, 1)
    clips[..., 8:10, 48:50] = 255
    clips[..., 40:52, 8:20] = 255  # 36 times its area
    small = train_tokenizer.smallness(clips, background, 4)
    speck, block = (half.sum() for half in small.view(2, 16, 16).chunk(2, 1))
    assert 0.3 < speck / block < 1 and small.count_nonzero() == 2 * (1 + 9)

    points = torch.tensor([[-0.5, 0.5], [0.0, 0.0]], requires_grad=True)
    centres = train_tokenizer.cell_centres(Namespace(height=64, width=64, patch=4))
    optimizer = torch.optim.SGD([points], 0.5)
    for _ in range(50):
        optimizer.zero_grad()
        train_tokenizer.coverage(points.expand(1, 2, 2, 2), small, centres).backward()
        optimizer.step()
    np.testing.assert_allclose(32 * points.detach() + 32, [[14, 46], [50, 10]], atol=0.1)


def test_each_camera_of_each_dataset_has_its_own_median(tmp_path, cached):
    caches = []
    for name, levels in {"a": (10, 200), "b": (90,)}.items():
        views = {f"camera_{view}": np.full((9, 16, 16, 3), level, np.uint8) for view, level in enumerate(levels)}
        views["camera_0"][3] = 255
        np.savez(tmp_path / f"{name}.npz", actions=np.ones((8, 1)), **views)
        caches.append(cached(tmp_path / f"{name}.npz", (16, 16)))
    medians = data.camera_medians(data.Windows(caches, data.whole_episodes(caches), 2))
    assert [medians[dataset].mean((1, 2, 3)).tolist() for dataset in (0, 1)] == [[10, 200], [90]]


def test_the_measures_tell_a_whole_misplaced_picture_from_a_blurred_one():
    world = open_source("world:push:1")
    truth = world.measure(world.render(STATE, 64, 64), STATE)
    assert (truth["whole"], truth["block_iou"]) == (1, 1)
    assert truth["disc_error_px"] < 3

    misplaced = world.measure(world.render(STATE + [30, -40, 60, 90, 2], 128, 128), STATE)
    assert misplaced["whole"] == 1
    assert misplaced["disc_error_px"] == pytest.approx(50, abs=4)
    assert misplaced["block_iou"] < 0.5

    top = Image.fromarray(np.moveaxis(world.render(STATE, 64, 64)[0], 0, -1))
    blurred = np.moveaxis(np.asarray(top.filter(ImageFilter.GaussianBlur(4))), -1, 0)
    assert world.measure(blurred[None], STATE)["whole"] == 0
    no_disc = world.measure(world.render(STATE - [900, 0, 0, 0, 0], 64, 64), STATE)
    assert (no_disc["whole"], no_disc["disc_error_px"]) == (0, 512)


def test_push_keys_adds_steered_episodes_and_holds_out_pushs_own():
    push = open_source("world:push:15")
    keys = open_source("world:push_keys:15")
    for index in (4, 14):
        np.testing.assert_array_equal(keys.episode(index).state, push.episode(index).state)
    steered = keys.episode(2)
    assert set(np.abs(steered.actions).max(1)) == {1}
    step = push.simulator(steered.state[0])
    np.testing.assert_allclose([step(action) for action in steered.actions], steered.state[1:], atol=1e-3)


def test_push_keys_ends_with_games_that_begin_late():
    push = open_source("world:push:1505")
    keys = open_source("world:push_keys:1505")
    np.testing.assert_array_equal(keys.episode(1504).state, push.episode(1504).state)
    late = keys.episode(1500)
    assert late.state.shape == push.episode(1500).state.shape
    assert np.abs(late.state[0] - push.episode(1500).state[0]).max() > 20
    step = push.simulator(late.state[0])
    np.testing.assert_allclose([step(action) for action in late.actions], late.state[1:], atol=0.1)


def test_a_rollout_that_has_gone_astray_stays_within_the_codecs_range():
    world = WorldModel.load(DEMO)
    world.reset(open_source("world:push:1").render(STATE, 64, 64)[None])
    world._episodes["latents"] = world._episodes["latents"] + 1000
    latents = world.step(np.zeros((1, world.actions_per_latent, 2)), decode=False)
    assert latents.abs().max().item() == pytest.approx(1, abs=1e-4)


class Doubling(train_ctrlworld.Denoiser):
    """Predicts twice the current frame, and keeps the contexts that it was shown."""

    def __init__(self):
        torch.nn.Module.__init__(self)
        self.mean = 0
        self.std = 1
        self.factor = torch.nn.Parameter(torch.tensor(2.0))
        self.seen = []
        self.dynamics = None
        self.objects = None

    def forward(self, noisy, sigma, history, current, batch):
        self.seen.append(torch.cat([history, current], 1).flatten(1).tolist())
        return self.factor * current


def test_an_unrolled_chunk_sees_the_models_own_frames_and_sends_its_gradient_through_them():
    args = train_ctrlworld.parse_args(["--backbone=mlp", "--train_chunks=6", "--unroll=3", "--error=mse"])
    truth = 10.0 + torch.arange(6)[:, None] + torch.arange(-1, 2)  # each chunk's past, current and next frame
    batch = {
        "latents": truth.view(1, 6, 3, 1, 1, 1, 1),
        "actions": torch.zeros(1, 6, 3, 1, 1),
        "inside": torch.tensor([[False, False, True, False, False, False]]),
        "noise": torch.zeros(1, 6, 4, 1, 1, 1, 1),
        "sigma": torch.full((1, 6), 1e6),
        "context_sigmas": torch.zeros(1, 6, 2),
        "states": torch.zeros(1, 6, 3, 0),
        "views": torch.ones(1, 1, dtype=torch.bool),
        "scored": torch.ones(1, 1, dtype=torch.bool),
    }
    model = Doubling()
    loss = train_ctrlworld.diffusion_loss(model, batch, args, unroll=3)
    assert model.seen == [[[9, 10], [12, 13]], [[10, 20], [13, 26]], [[20, 40], [26, 52]]]
    loss.sum().backward()  # of (10 k³ − 13)² / 6, at k = 2
    assert loss.item() == pytest.approx(67**2 / 6)
    assert model.factor.grad.item() == pytest.approx(2 * 67 * 120 / 6)


def test_unrolling_never_replaces_the_kept_first_frame():
    args = train_ctrlworld.parse_args(["--backbone=mlp", "--num_history=2", "--keep_first=1"])
    chunk = {
        "latents": torch.arange(4.0).view(1, 4, 1, 1, 1, 1),
        "actions": torch.zeros(1, 4, 1, 1),
        "inside": torch.ones(1),
        "noise": torch.zeros(1, 5, 1, 1, 1, 1),
        "sigma": torch.ones(1),
        "context_sigmas": torch.zeros(1, 3),
        "views": torch.ones(1, 1, dtype=torch.bool),
        "scored": torch.ones(1, 1, dtype=torch.bool),
    }
    model = Doubling()
    train_ctrlworld.chunk_loss(
        model, chunk, args, list(torch.arange(10.0, 14).view(4, 1, 1, 1, 1, 1)), torch.zeros(1, 2, 0)
    )
    assert model.seen == [[[0, 12, 13]]]


def test_the_average_agrees_with_torchs_once_it_is_warm():
    model = torch.nn.Linear(3, 3)
    ours = torch.nn.Linear(3, 3)
    ours.load_state_dict(model.state_dict())
    theirs = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9))
    theirs.update_parameters(model)
    for step in range(1000, 1005):
        torch.nn.init.normal_(model.weight)
        update_average(ours, model, 0.9, step)
        theirs.update_parameters(model)
    torch.testing.assert_close(ours.weight, theirs.module.weight)


@pytest.mark.parametrize("words", [MLP, ["--unroll=2", "--ema=0.9"]], ids=["mlp", "dit"])
def test_unrolling_and_the_average_resume_exactly_and_agree_across_ranks(train, tmp_path, words):
    words = [*words, constants(history_gap=1 if words is MLP else 3)]
    words = [*words, "--data", "world:push:6", lerobot_v2(tmp_path / "arm", length=12, width=3), "--save_every=3"]
    train("ctrlworld", tmp_path / "whole", *words, "--eval_batches=10")
    train("ctrlworld", tmp_path / "resumed", *words, "--resume", tmp_path / "whole/step_0000003.pt")
    train("ctrlworld", tmp_path / "two", *words, "--batch_size=2", ranks=2)
    whole = checkpoints.load(tmp_path / "whole/latest.pt")
    resumed = checkpoints.load(tmp_path / "resumed/latest.pt")
    torch.testing.assert_close(whole.extra["ema"], resumed.extra["ema"], atol=0, rtol=0)
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "whole"), rel=2e-3)
    loaded = WorldModel.load(tmp_path / "whole/latest.pt").trained.denoiser.head.weight
    assert torch.equal(loaded, whole.extra["ema"]["head.weight"])
    assert not torch.equal(loaded, whole.model["head.weight"])
    assert {"dataset/arm/psnr_copy", "dataset/world-push/psnr"} <= summary(tmp_path / "whole")["eval"].keys()


def test_points_and_the_mlp_follow_an_action_and_sample_a_coin(train, tmp_path):
    """The action sets a lamp: −1 dark, 1 bright, and 0 either, at random."""
    rng = np.random.default_rng(0)
    actions = rng.choice([-1.0, 0.0, 1.0], (2000, 1))
    lamp = np.roll(np.where(actions == 0, rng.choice([-1, 1], actions.shape), actions), 1)
    pixels = np.broadcast_to((128 + 100 * lamp)[..., None, None], (2000, 16, 16, 3))
    write_hdf5(tmp_path / "lamp.h5", pixels, actions, [100] * 20)
    common = ["--data", tmp_path / "lamp.h5", "--frame_stride=1"]
    points = ["--arch=points", "--height=16", "--width=16", "--n_latents=1", "--d_model=8", "--mae_p_max=0"]
    train("tokenizer", tmp_path / "t", *common, *points, "--max_steps=100", "--lr=1e-2")
    sampler = ["--sample_steps=8", "--error=mse", "--sigma_mean=0", "--unroll=1", "--lr=1e-2", "--batch_size=16"]
    train(
        "ctrlworld",
        tmp_path / "w",
        *common,
        "--backbone=mlp",
        "--train_chunks=12",
        *sampler,
        "--max_steps=300",
        "--vae",
        tmp_path / "t/best.pt",
    )
    world = WorldModel.load(tmp_path / "w/best.pt")
    world.reset(np.full((1000, 1, 3, 16, 16), 28, np.uint8))
    brightness = world.step(np.tile([[1.0], [-1.0], [0.0]], (1000, 1, 1))).float().mean((2, 3, 4, 5))
    bright = (brightness > 178).float().mean(0).tolist()
    dark = (brightness < 78).float().mean(0).tolist()
    assert bright[0] > 0.9
    assert dark[1] > 0.9
    assert min(bright[2], dark[2]) > 0.25  # a mean would be grey


def test_evaluate_replays_every_held_out_episode_to_its_own_end(train, tmp_path):
    lengths = [6 + index % 7 for index in range(25)]  # episodes 4, 14 and 24 have 10, 6 and 9 frames
    ramp = np.concatenate([10 * np.arange(length) for length in lengths]).astype(np.uint8)
    pixels = np.broadcast_to(ramp[:, None, None, None], (len(ramp), 32, 32, 3))
    write_hdf5(tmp_path / "a, b.h5", pixels, np.random.default_rng(0).random((len(ramp), 2)), lengths)
    done = train("ctrlworld", tmp_path / "w", "--data", tmp_path / "a, b.h5", "world:push:6", "--frame_stride=1")
    assert "rollouts are scored on 3 of 4 held-out episodes" in done.text
    done = run("tools/evaluate.py", tmp_path / "w", "--videos", "--dino=never/downloaded")  # tests are offline
    assert "the DINOv2 score is skipped" in done.text

    with open(tmp_path / "w/replay/horizons.csv") as file:
        rows = list(csv.DictReader(file))
    own = [row for row in rows if row["dataset"].endswith("a, b.h5")]
    assert [int(row["episodes"]) for row in own] == [3, 3, 3, 3, 3, 2, 2, 2, 1]
    expected = [20 * np.log10(255 / (10 * frames)) for frames in range(1, 10)]
    assert [float(row["psnr_copy"]) for row in own] == pytest.approx(expected, abs=1e-3)
    assert (rows[-1]["dataset"], rows[-1]["seconds"]) == ("world:push:6", "8")
    assert 0 <= float(rows[-1]["block_iou"]) <= 1
    assert len((tmp_path / "w/replay/episodes.csv").read_text().splitlines()) == 1 + 4
    with av.open(str(tmp_path / "w/replay/0-a-b-000014.mp4")) as file:
        assert file.streams.video[0].frames == 6


def test_dinov2_prefers_a_whole_misplaced_picture_that_psnr_does_not():
    dino = Dino(download("facebook/dinov2-small"), torch.device("cpu"))
    world = open_source("world:push:1")
    truth = torch.tensor(world.render(STATE, 64, 64))
    misplaced = torch.tensor(world.render(STATE + [20, 20, 25, 25, 0], 64, 64))
    blurred = torch.nn.functional.avg_pool2d(truth.float(), 9, 1, 4, count_include_pad=False).byte()
    errors = [(picture.float() - truth).square().mean() for picture in (misplaced, blurred)]
    distances = [dino.distances(truth / 255, {"": picture / 255})[""].mean() for picture in (misplaced, blurred)]
    assert errors[0] > errors[1]
    assert distances[0] < distances[1]
