"""The robot's state as a part of the dynamics, and success as it is read from the same numbers."""

import numpy as np
import pytest
import torch
from helpers import losses, run, running_sums, summary

import train_ctrlworld
from parts.ctrlworld import success
from train_ctrlworld import WorldModel

SHAPE = {"views": 1, "latent": [2, 1, 2], "action_count": 1, "action_dim": 2, "state_dim": 3}
SHAPE |= {"text_width": 0, "embodiments": 1}


def conditions(count):
    return {"embodiment": torch.zeros(count, dtype=torch.long), "text": torch.zeros(count, 1, dtype=torch.long)}


def write_lamp(path):
    """The actions charge a battery, which is the state and which no camera sees. A lamp is lit while it is over 0."""
    for group, charge in running_sums(path, 0, 1.5):
        lamp = np.where(charge > 0, 228, 28).astype(np.uint8)
        group["obs/image"] = np.broadcast_to(lamp[:, None, None, None], (24, 16, 16, 3))
        group["states"] = charge[:, None]
    return path


@pytest.fixture(scope="module")
def lamp(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lamp")
    common = ["--data", write_lamp(folder / "lamp.hdf5"), "--frame_stride=1", "--eval_batches=1", "--log_every=0"]
    words = "--H 16 --W 16 --n_latents 2 --d_model 8 --max_steps 80"
    run("train_tokenizer.py", *common, *words.split(), cwd=folder)
    words = "--d_model 32 --depth 2 --max_steps 250 --batch_size 16 --train_chunks 8 --redraw false"
    run("train_ctrlworld.py", *common, *words.split(), cwd=folder)
    return WorldModel.load(folder / "out/ctrlworld")


def test_the_frames_follow_a_state_that_the_first_frame_does_not_show(lamp):
    lamp.reset(np.full((2, 1, 3, 16, 16), 28, np.uint8), state=[[-1.2], [-3.6]])
    brightness = lamp.step(np.full((2, 6, 1), 0.8)).float().mean((2, 3, 4, 5))
    charge = torch.tensor([[-1.2], [-3.6]]) + 0.8 * torch.arange(1, 7)
    torch.testing.assert_close(lamp.outcomes["state"][..., 0], charge, atol=0.1, rtol=0)
    assert brightness[charge < 0].max() < 60 and brightness[charge > 1].min() > 150


def test_a_state_that_is_not_given_is_estimated_from_the_frame(lamp):
    frames = np.full((3, 1, 3, 16, 16), np.array([28, 228, 228])[:, None, None, None, None], np.uint8)
    lamp.reset(frames, state=[[np.nan], [np.nan], [0.25]])
    dark, bright, given = lamp.state[:, 0].tolist()
    assert dark < -0.5 and bright > 0.5 and given == pytest.approx(0.25)


@pytest.mark.quick
def test_with_a_state_the_mlps_prediction_is_affine_in_the_motion_and_without_one_it_is_not():
    """So the scene alone decides what moves with the robot."""
    model = train_ctrlworld.MLP(train_ctrlworld.parse_args(["--backbone=mlp"]), SHAPE)
    torch.nn.init.normal_(model.head.weight, std=0.1)
    steps = torch.arange(3.0)

    def line(*shape):
        return torch.randn(shape) + steps.view(3, *[1] * len(shape)) * torch.randn(shape)

    current = torch.randn(1, 1, 1, 2, 1, 2).expand(3, -1, -1, -1, -1, -1)
    batch = conditions(3) | {"actions": line(3, 1, 2), "skip": torch.ones(3), "keep": torch.ones(3)}
    states = torch.stack([line(3), torch.ones(3, 3)], 1)
    history = line(1, 1, 2, 1, 2)
    bends = []
    for own in (states, states * torch.nan):
        predicted = model(current, torch.full((3,), 1e3), history, current, batch | {"states": own})
        assert predicted.diff(dim=0).abs().max() > 0.1
        bends.append(predicted.diff(n=2, dim=0).abs().max())
    assert bends[0] < 0.01 and bends[1] > 0.1


@pytest.mark.parametrize("words", [["--backbone=dit"], ["--backbone=svd", "--n_heads=1"]], ids=["dit", "svd"])
def test_every_backbone_predicts_the_state_in_its_rollout(words, train, tmp_path):
    train("ctrlworld", tmp_path, *words, "--outcome_steps=0")
    assert summary(tmp_path)["eval"]["state_mse"] != summary(tmp_path)["eval"]["state_mse_copy"]
    world = WorldModel.load(tmp_path)
    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(1, 2, 3, 32, 32), dtype=np.uint8)
    actions = rng.uniform(-1, 1, (1, 16, 2))
    paths = []
    for cuts in ([], [8] if "svd" in words[0] else [2, 8, 10]):
        world.reset(frames, state=[[100, 200, 300, 250, 1]])
        parts = []
        for part in np.split(actions, cuts, 1):
            world.step(part)
            parts.append(world.outcomes["state"])
        paths.append(torch.cat(parts, 1))
    assert paths[0].shape == (1, 8, 5) and paths[0].diff(dim=1).abs().min() > 0
    torch.testing.assert_close(*paths, atol=1e-2, rtol=0)


def test_the_state_can_be_left_out(train, tmp_path):
    train("ctrlworld/mlp", tmp_path, "--state_dynamics=false")
    world = WorldModel.load(tmp_path)
    world.reset(np.zeros((1, 2, 3, 32, 32), np.uint8), "push the block to the left")
    world.step(np.zeros((1, 2, 2)))
    assert world.state is None and 0 < world.success < 1 and "state_mse" not in summary(tmp_path)["eval"]


def test_three_ranks_train_both_networks_as_one_does(train, tmp_path):
    train("ctrlworld/mlp", tmp_path / "one", "--batch_size=3", "--outcome_steps=0")
    train("ctrlworld/mlp", tmp_path / "three", "--batch_size=1", "--outcome_steps=0", ranks=3)
    assert losses(tmp_path / "three") == pytest.approx(losses(tmp_path / "one"), rel=2e-3)


@pytest.mark.parametrize("spread", [1, 0], ids=["anywhere", "always alike"])
def test_a_success_needs_its_parts_in_the_right_relation_though_the_data_hold_no_near_miss(spread, monkeypatch):
    """The first keypoint is an object, and the second its goal. Until it is done, the object lies far to the left."""
    monkeypatch.setattr(success, "STEPS", 300)
    goals = spread * (2 * torch.rand(2000, 2) - 1)
    is_done = torch.arange(2000) % 4 == 0
    objects = torch.where(is_done[:, None], goals, torch.randn(2000, 2) / 4 - 4)
    frames = {"latents": torch.stack([objects, goals], 2).view(-1, 1, 2, 1, 2) + 3, "success": is_done.float()}
    frames |= conditions(2000) | {"state": torch.full((2000, 3), torch.nan)}
    network = success.fit(train_ctrlworld.parse_args(["--backbone=mlp"]), SHAPE, frames)

    def judged_done(objects):
        latents = torch.stack([objects, goals], 2).view(-1, 1, 1, 2, 1, 2) + 3
        return (network.events(latents, frames["state"][:, None], frames)["success"] > 0).float().mean()

    assert judged_done(goals) > 0.95
    if spread:
        assert judged_done(-goals) < 0.15
