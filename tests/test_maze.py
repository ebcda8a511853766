import numpy as np
from helpers import constants, summary

from sources import open_source
from sources.worlds.maze import NODES, floor
from sources.worlds.tworoom import ARENA

MAZE = open_source("world:maze")


def test_the_corridors_form_a_tree():
    """A shape's pieces less its holes are its corners, less its edges, plus its squares (Euler)."""
    free = floor(ARENA)[..., 0] > 0
    edges = (free[1:] & free[:-1]).sum() + (free[:, 1:] & free[:, :-1]).sum()
    squares = (free[1:, 1:] & free[1:, :-1] & free[:-1, 1:] & free[:-1, :-1]).sum()
    assert free.sum() - edges + squares == 1
    assert all(free[int(y), int(x)] for x, y in NODES)


def test_episodes_stay_in_the_corridors_replay_and_visit_every_leaf():
    places = []
    for seed in range(40):
        states, actions, _ = MAZE.play(np.random.default_rng(seed))
        step = MAZE.simulator(states[0])
        assert np.array_equal([step(action) for action in actions], states[1:])
        places += states
    x, y = np.array(places).astype(int).T
    assert floor(ARENA)[y, x].all()
    assert (np.linalg.norm(np.array(places) - NODES[15:, None], axis=-1).min(1) < 12).all()


def test_a_goal_is_hard_where_heading_straight_fails():
    assert not MAZE.is_hard(NODES[1], NODES[2])  # along the trunk
    assert MAZE.is_hard(np.float32([80, 80]), np.float32([144, 80]))  # neighbouring leaves of its two halves


def test_the_jepa_plans_in_it_with_a_narrow_embedding_and_a_wide_predictor(train, tmp_path):
    planning = ["--eval_episodes=2", "--cem_iterations=1", "--trm=hybrid", constants(trm_steps=2)]
    train("jepa", tmp_path, "--data=world:maze:20", "--d_model=4", "--d_predictor=16", *planning)
    assert {"success", "success_hard", "success_hard_random"} <= set(summary(tmp_path)["eval"])
