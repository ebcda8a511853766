"""Sharp pictures from blurred paintings and real frames."""

from argparse import Namespace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import lerobot_v2, numbers_of, run, summary

from parts.ctrlworld.drawing import Drawer
from parts.ctrlworld.warping import draw, flow_between
from parts.trials.replays import nearest_frames
from support import checkpoints
from support.errors import InputError
from train_ctrlworld import WorldModel


def scene(shift=0, seed=0, side=128):
    """Smooth shapes under a fine texture, moved to the right by so many px."""
    generator = torch.Generator().manual_seed(seed)
    shapes = F.interpolate(torch.rand(1, 3, 8, 8, generator=generator), side, mode="bicubic")
    return (0.8 * shapes + 0.2 * torch.rand(1, 3, side, side, generator=generator)).roll(shift, 3)


def painted(picture):
    return F.interpolate(F.avg_pool2d(F.pad(picture, [4] * 4, "circular"), 9, 1), 64, mode="bilinear")


def drawn(truth, *frames):
    return draw(painted(truth), torch.stack(frames, 1), torch.stack([painted(frame) for frame in frames], 1))


def error(a, b):
    return (a - b)[..., 16:-16].square().mean().item()


def test_the_flow_is_the_shift():
    target, source = (F.avg_pool2d(painted(scene(shift)), 2) for shift in (4, 0))
    x, y = flow_between(target, source)[0, :, 4:-4, 4:-4].mean((1, 2)) * 64  # in px
    assert (x.item(), y.item()) == pytest.approx((-4, 0), abs=0.5)


def test_what_has_not_changed_is_the_start_frame():
    assert error(drawn(scene(), scene(), scene(seed=1)), scene()) < 1e-6


def test_detail_moves_with_the_painting():
    truth = scene(4)
    assert error(drawn(truth, scene()), truth) < 0.5 * error(F.interpolate(painted(truth), 128), truth)


def test_what_the_start_lacks_comes_from_a_kept_frame_and_what_no_frame_has_is_painted():
    assert error(drawn(scene(seed=1), scene(), scene(seed=1)), scene(seed=1)) < 1e-4
    new = scene(seed=2)
    assert error(drawn(new, scene(), scene(seed=1)), new) < 0.2 * min(error(scene(seed=seed), new) for seed in (0, 1))


def test_a_model_draws_in_the_cameras_aspect_at_a_chosen_size_from_training_frames_alone(train, tmp_path):
    train("ctrlworld/mlp", tmp_path / "w", "--data", lerobot_v2(tmp_path / "arm", size=(96, 144)), "--frame_stride=1")
    assert {"psnr_nearest", "rollout/psnr_nearest"} <= summary(tmp_path / "w")["eval"].keys()
    for size, expected in {0: (64, 96), 48: (48, 72), 500: (96, 144)}.items():
        world = WorldModel.load(tmp_path / "w/best.pt", size=size)
        world.reset(np.zeros((1, 1, 96, 144, 3), np.uint8))
        assert world.step(np.zeros((1, 2, 2))).shape == (1, 2, 1, 3, *expected)
    shown = numbers_of(
        nearest_frames(world, torch.zeros(1, 3, 96, 144), np.arange(100.0).repeat(2).reshape(1, 100, 2))[0, :, 0] * 255
    )
    assert shown == sorted(shown) and 75 < max(shown) < 80  # frames 80 to 99 are held out
    run("tools/policy.py", "random", tmp_path / "w", "--size=48", "--frames=2")


def test_a_model_can_keep_no_frames_or_only_paint(train, tmp_path):
    train("ctrlworld/mlp", tmp_path / "none", "--kept_frames=0")
    assert checkpoints.load(tmp_path / "none/best.pt").extra["drawing"]["kept"] is None
    train("ctrlworld/mlp", tmp_path / "plain", "--redraw=false")
    with pytest.raises(InputError, match="decodes only at"):
        WorldModel.load(tmp_path / "plain/best.pt", size=64)


def test_little_data_get_few_steps_and_a_word_about_what_is_lacking(small, tmp_path):
    words = [word for word in small("ctrlworld/mlp") if word not in ("--max_steps", "6")]
    done = run("train_ctrlworld.py", *words, "--max_epochs=1", "--out", tmp_path)
    assert summary(tmp_path)["step"] == 13  # 200 windows, 16 in a step
    assert "--max_steps 13 --weight_decay 0.5 --dropout 0.5" in done.text
    assert "no better than copying the last frame" in done.text and "5 episodes" in done.text


def test_a_model_with_flipped_signs_scores_below_copying(small, tmp_path):
    astray = "from parts.ctrlworld import Evaluator as E; own = E.imagined\n"
    astray += "E.imagined = lambda *arguments: [-each for each in own(*arguments)]"
    done = run("train_ctrlworld.py", *small("ctrlworld/mlp"), "--kept_frames=1", "--out", tmp_path, prelude=astray)
    scores = summary(tmp_path)["eval"]
    assert scores["psnr"] < scores["psnr_copy"] - 0.5 and "no better than copying" in done.text
    assert "worse than copying the last frame" in run("tools/policy.py", "random", tmp_path, "--frames=1").text


def test_the_nearest_frames_baseline_averages_noise_away_and_keeps_an_exact_match():
    """Each kept frame is as bright as its action, plus noise."""
    actions = torch.linspace(0, 1, 101)[:, None, None]
    noise = 20 * torch.randn(101, 3, 8, 8)
    drawer = Drawer(Namespace(redraw=False), SimpleNamespace(size=(8, 8), draw=None), None, (8, 8))
    drawer.kept = {"actions": actions, "cameras": torch.zeros(101, 2)}
    drawer.picture = lambda row: 255 * actions[row] + noise[row]
    wanted = torch.tensor([0.1, 0.505, 0.7]).view(1, 3, 1, 1)
    start = torch.full((1, 1, 1, 3, 8, 8), 0.1)
    arguments = wanted, start, torch.zeros(1).long()
    single = drawer.nearest_by_action(*arguments)[0, :, 0]
    mean = drawer.nearest_by_action(*arguments, first_actions=wanted[:, :1])[0, :, 0]
    assert (mean[1] - 0.505).square().mean() < 0.5 * (single[1] - 0.505).square().mean()
    torch.testing.assert_close(single[2], drawer.picture(70) / 255)
    torch.testing.assert_close(mean[2], single[2], atol=0.02, rtol=0)


def test_in_a_large_picture_a_moving_thing_does_not_drag_what_lies_beside_it():
    def with_square(left):
        picture = scene(side=256)
        picture[..., 64:128, left : left + 64] = 0
        return picture

    truth = with_square(80)
    wrong = (drawn(truth, with_square(64)) - truth).abs()
    assert wrong[..., 144:170, 64:144].mean() < 0.01
