"""Discrete actions stay distinct: in what the models are given, and in what the planner returns."""

import numpy as np
import pytest
import torch
from helpers import write_hdf5

from parts.jepa import planner
from parts.robots import discrete
from support.errors import InputError
from train_ctrlworld import WorldModel
from train_jepa import JEPA


@pytest.mark.parametrize(
    "actions, declared, count",
    [
        ([[0], [3], [17]], None, 3),
        (np.eye(4), None, 4),
        ([[0, 1], [1, 1], [1, 0]], None, 3),
        ([[0.5], [1]], None, 0),
        ([[-1], [1]], None, 0),
        (np.arange(100)[:, None], None, 0),
        ([[1], [1]], None, 0),
        ([[0], [1]], False, 0),
        ([[-0.5], [1]], True, 2),
    ],
)
def test_they_are_detected_or_declared(actions, declared, count):
    choices = discrete.find_choices([np.float32(actions)] * 4, declared, "data")
    assert (0 if choices is None else len(choices)) == count


def test_a_few_whole_numbers_that_never_recur_are_no_choices():
    assert discrete.find_choices([np.arange(30.0)[:, None]], None, "data") is None


@pytest.fixture
def game(tmp_path):
    """Action 5 is pressed once, and only in a held-out episode."""
    actions = np.random.default_rng(0).integers(5, size=200)
    actions[170] = 5
    write_hdf5(tmp_path / "game.h5", np.zeros((200, 16, 16, 3)), actions, [40] * 5)
    return tmp_path / "game.h5"


def test_the_world_model_gets_each_action_as_its_own_input_and_refuses_any_other(train, game, tmp_path):
    train("ctrlworld", tmp_path / "w", "--data", game, "--frame_stride=1", "--max_steps=1")
    world = WorldModel.load(tmp_path / "w/best.pt")
    assert (world.action_dim, world.action_choices) == (1, [[n] for n in range(6)])
    assert torch.equal(world.robot.scaled(np.arange(6.0).reshape(6, 1, 1))[:, 0, 0], torch.eye(6))
    world.reset(np.zeros((1, 1, 3, 32, 32), np.uint8))
    assert world.step([[[5], [0]]]).shape[:2] == (1, 2)
    with pytest.raises(InputError, match="must be one of"):
        world.step([[[4.5]]])


def test_the_planner_finds_a_sequence_of_real_choices(train, game, tmp_path):
    train("jepa", tmp_path / "j", "--data", game, "--frame_stride=2", "--max_steps=1")
    model = JEPA.load(tmp_path / "j/best.pt")
    conds = model.condition(torch.tensor([[4.0, 4], [4, 5], [4.2, 4.8]]))
    assert not torch.allclose(conds[0], conds[1])
    assert torch.equal(conds[1], conds[2])

    wanted = torch.tensor([5.0, 0, 3, 5, 0, 0, 1, 5, 2, 4]).view(5, 2)  # no order among them helps to find it
    model.cost = lambda context, past, candidates, *_: {"total": (candidates != wanted).sum((2, 3)).float()}
    vars(model.args).update(horizon=5, cem_samples=100, cem_elites=10, cem_iterations=10)
    nothing = torch.zeros(1, 1)
    assert torch.equal(planner.plan(model, nothing, nothing, nothing, "none", torch.Generator())[0], wanted)
