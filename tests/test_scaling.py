"""Rare large actions stay distinct, a glitch flattens no column, and a wrapped angle does not jump."""

import numpy as np
import pytest
import torch
from helpers import SHARED, real_data, write_hdf5

from parts.robots.embodiments import action_scale, moments, scaled_actions, scaled_width, standardised
from sources import open_source
from train_ctrlworld import WorldModel
from train_jepa import JEPA

pytestmark = pytest.mark.quick


def episodes():
    """Columns: ordinary with one glitch, rare moves over noise, a wrist near ±180°, and a base that spins."""
    rng = np.random.default_rng(0)
    t = np.arange(60)
    found = []
    for e in range(10):
        wrist = (2 * np.sin(t / 3 + e) + 360) % 360 - 180
        base = (0.2 * t + e) % (2 * np.pi) - np.pi
        found.append(np.float32([rng.uniform(-1, 1, 60), rng.normal(0, 1e-4, 60), wrist, base]).T)
        found[-1][20, 1] = [0.5, 0, -0.2][e % 3]
    found[2][30, 0] = 65535
    return found


def test_the_world_models_scale():
    embodiment = action_scale(episodes(), clips=False)
    scaled = scaled_actions(np.stack(episodes()), embodiment)
    assert scaled.shape[2] == scaled_width(embodiment) == 5
    assert 0.5 < scaled[0, :, 0].std() < 0.7 and np.abs(scaled).max() < 15 and embodiment["high"][0] < 1
    moves = scaled_actions(np.float32([[0, move, 180, 0] for move in (-0.2, 0, 0.2, 0.5, 0.9)]), embodiment)[:, 1]
    assert np.diff(moves).min() > 0.5 and embodiment["high"][1] == 0.5
    assert np.abs(np.diff(scaled[..., 2:], axis=1)).max() < 0.4


@pytest.mark.parametrize("high", [3.14, 180, 359])
def test_numbers_that_only_fill_such_a_range_are_no_angles(high):
    rng = np.random.default_rng(0)
    low = 0 if high > 180 else -high
    at_random = rng.uniform(low, high, (500, 1))
    back_and_forth = low + (high - low) * np.abs(np.sin(np.arange(500) / 9))[:, None]
    switch = rng.choice([low, high], (500, 1))
    assert "angles" not in action_scale([np.hstack([at_random, back_and_forth, switch])], clips=False)


def test_published_weights_keep_their_clipping():
    assert np.abs(scaled_actions(np.stack(episodes()), action_scale(episodes(), clips=True))).max() == 1


def test_a_glitch_in_a_state_is_unknown():
    states = np.sin(np.arange(600.0))[:, None]
    states[[5, 50, 500], 0] = 65535, np.nan, np.inf
    mean, deviation = moments(states)
    assert deviation == pytest.approx([0.7], abs=0.02)
    assert np.flatnonzero(np.isnan(standardised(states, mean, deviation))).tolist() == [5, 50, 500]


def test_both_trainers_use_it(tmp_path, train):
    pixels = np.random.default_rng(0).integers(255, size=(600, 32, 32, 3))
    write_hdf5(tmp_path / "d.h5", pixels, np.concatenate(episodes()), [60] * 10)
    train("jepa", tmp_path / "j", "--data", tmp_path / "d.h5", "--frame_stride=1")
    jepa = JEPA.load(tmp_path / "j/best.pt")
    assert jepa.action_stats[1, 0] < 1
    torch.testing.assert_close(*jepa.condition(torch.tensor([[0, 0, 181.0, 0], [0, 0, -179, 0]])))

    train("ctrlworld", tmp_path / "w", "--data", tmp_path / "d.h5", "--frame_stride=1", "--lr=0.05")
    world = WorldModel.load(tmp_path / "w/best.pt")

    def after(*action):
        world.reset(np.uint8(pixels[:1, None]))
        return world.step(np.float32([[action]]))

    assert torch.equal(after(0, 0, 181, 0), after(0, 0, -179, 0))
    assert not torch.equal(after(0, 0.2, 180, 0), after(0, 0.5, 180, 0))


@real_data
def test_the_real_arms_rare_turns_stay_distinct():
    source = open_source(str(SHARED / "lerobot/cr5_v21_av1"))
    embodiment = action_scale([source.episode(e).actions for e in range(16) if e % 10 != 4], clips=False)
    turns = np.zeros((4, 7), np.float32)
    turns[:, 5] = -0.93, -0.3, -0.03, 0
    assert np.diff(scaled_actions(turns, embodiment)[:, 5]).min() > 0.5
