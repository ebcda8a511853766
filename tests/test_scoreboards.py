"""The peers' protocols. Those that need stable-worldmodel's simulators skip without that peer."""

import json
import math
import subprocess
from argparse import Namespace

import numpy as np
import pytest
from helpers import PEERS, SHARED, peer_python, real_data, run

from tools.bench import pusht_data
from tools.bench.environments import environment
from tools.bench.planning import evaluation, tworoom

ZARR = SHARED / "zarr/pusht_cchi_v7_replay.zarr"
BENCH = "tools/bench/__main__.py"


def in_peer(script, peer="stable-worldmodel"):
    """The words that it prints."""
    command = [peer_python(peer), "-c", f"from sources import load_triton; load_triton()\n{script}"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout.split()


def test_the_swept_disc_moves_freely_slides_along_the_wall_and_passes_only_where_it_fits():
    assert tworoom.slide(50 + 50j, 55 + 47j) == pytest.approx(55 + 47j)
    assert tworoom.slide(98 + 100j, 103 + 105j) == pytest.approx(100 + 105j, abs=0.06)
    rng = np.random.default_rng(0)
    point = 95 + 49j
    crossings = []
    for move in rng.uniform(-5, 5, (3000, 2)):
        pull = (112 + 49j - point) / 30
        after = tworoom.slide(point, point + complex(*move) + pull)
        assert abs(tworoom.from_wall(after)) > tworoom.RADIUS - 1e-6
        if (point.real < 112) != (after.real < 112):
            crossings.append(after.imag)
        point = after
    assert len(crossings) > 20 and min(crossings) > 41.5 and max(crossings) < 56.5


def test_clear_takes_one_start_from_each_episode_that_goes_cleanly_through_the_door():
    def episode(start_y, end_x):
        return np.linspace([60, start_y], [end_x, start_y], 30)

    episodes = [episode(49, 160), episode(36, 160), episode(49, 100), episode(45, 160)]
    task = tworoom.TwoRoom(Namespace())
    assert [stretch[0, 1] for stretch in evaluation.clear_starts(task, episodes, 4)] == [49, 45, 49, 45]
    assert len(evaluation.published_starts(episodes, 100)) == 4 * 5


def test_a_rule_has_to_hold_for_its_steps_in_a_row():
    is_met = np.array([True, False, True, True, False, True])
    assert [evaluation.holds(is_met, steps) for steps in (1, 2, 3)] == [True, True, False]


@pytest.mark.parametrize("name", ["TwoRoom", "Reacher"])
def test_recorded_actions_reach_their_goal_under_every_rule_and_still_ones_do_not(name):
    script = f"""
from stable_worldmodel.policy import BasePolicy
from tools.bench.planning.evaluation import clear_starts, try_policy
from tools.bench.planning.{name.lower()} import {name}
import numpy as np
task = {name}(None)
episodes = task.collect(40, 0, False)
(stretch,) = clear_starts(task, [episode["state"] for episode in episodes], 1)
episode, first = next((e, row) for e in episodes for row, state in enumerate(e["state"]) if (state == stretch[0]).all())
for scale in (1, 0):
    for under_clear in (False, True):
        actions = iter([*episode["action"][first : first + 25], *np.zeros((25, 2), np.float32)])
        policy = BasePolicy(get_action=lambda info: scale * next(actions)[None])
        results = try_policy(task, policy, [stretch], under_clear)
        print(results["moderate" if under_clear else "success"][0])
"""
    assert in_peer(script)[-4:] == ["True", "True", "False", "False"]


def test_the_fingertip_is_where_mujoco_has_it():
    script = """
import numpy as np
from tools.bench.planning.reacher import Reacher, fingertip
(episode,) = Reacher(None).collect(1, 0, False)
env = Reacher(None).env
env.set_state(episode["state"][-1, :2], episode["state"][-1, 2:])
print(np.abs(env.info["finger_pos"] - fingertip(episode["state"][-1])).max())
"""
    assert float(in_peer(script)[-1]) < 1e-6


def test_the_control_suite_gives_no_state_and_the_rewards_of_two_steps():
    script = """
import gymnasium, numpy as np
from dm_control import suite
env = gymnasium.make("docs.control_suite:cartpole-swingup", render_mode="rgb_array")
observation, _ = env.reset(seed=0)
theirs = suite.load("cartpole", "swingup")
theirs.reset()
with theirs.physics.reset_context():
    theirs.physics.set_state(env.unwrapped.env.physics.get_state())
actions = np.random.default_rng(0).uniform(-1, 1, (500, 1)).astype(np.float32)
steps = [env.step(action) for action in actions]
gap = sum(step[1] for step in steps) - sum(theirs.step(action).reward for action in actions.repeat(2, 0))
print(observation.size, *env.render().shape, [step[3] for step in steps].index(True), abs(gap) < 1e-3)
"""
    assert in_peer(script, "control-suite")[-6:] == ["0", "64", "64", "3", "499", "True"]


@pytest.mark.parametrize("key, geometry", [("tworoom_planning", "lewm"), ("reacher_planning", "euclidean")])
def test_a_planning_protocol_runs_whole_and_a_second_run_repeats_nothing(key, geometry, tmp_path):
    peer_python("stable-worldmodel")
    words = [key, "--effort=0.002", "--test_cases=2", "--seeds=1", "--peers", PEERS, "--json=scores.json"]
    results = []
    for _ in range(2):
        run(BENCH, *words, "--geometry", geometry, cwd=tmp_path)
        results.append(json.loads((tmp_path / "scores.json").read_text())[key])
    assert results[0] == results[1] and results[0]["starts"] == results[0]["clear_starts"] == 2
    (config,) = tmp_path.rglob("config.json")
    assert {"geometry": geometry, "seed": 100}.items() <= json.loads(config.read_text()).items()


def test_a_place_is_carried_along_with_the_block():
    then = np.array([100, 100, 0.0])
    now = np.array([300, 200, math.pi / 2])
    assert pusht_data.carried(np.array([110, 100]), then, now) == pytest.approx([300, 210])


def test_other_data_are_refused_before_a_peer_is_installed(tmp_path):
    for words in ([], ["--data=world:push:206"], ["--data=world:tworoom:2"]):  # world:push has Push-T's columns
        run(BENCH, "pusht_planning", *words, "--peers=peers", status=2, cwd=tmp_path).refused("Push-T")
    assert not (tmp_path / "peers").exists()


@real_data
def test_a_clean_replay_follows_the_person_and_a_noisy_one_does_not():
    script = f"""
import numpy as np
from tools.bench import pusht_data
for seed in (0, 1):
    gaps = []
    for demo in pusht_data.demos_in({str(ZARR)!r})[:9]:
        states = pusht_data.replay(demo, seed, 224)["state"]
        gaps.append(np.abs(states[:, :2] - demo.states[: len(states), :2]).mean())
    print(np.median(gaps))
"""
    clean, noisy = map(float, in_peer(script)[-2:])
    assert clean < 1 and noisy > 5


@real_data
@pytest.mark.parametrize("key, score", [("pusht_planning", "success"), ("pusht_prediction", "psnr")])
def test_a_protocol_runs_whole_and_trains_on_no_test_demonstration(key, score, tmp_path):
    peer_python("stable-worldmodel")
    words = ["--data", ZARR, "--effort=0.001", "--test_cases=2", "--seeds=1", "--peers", PEERS, "--json=scores.json"]
    run(BENCH, key, *words, cwd=tmp_path)
    result = json.loads((tmp_path / "scores.json").read_text())[key]
    assert result[score] >= 0 and {f"{score}_copy", f"{score}_random"} & result.keys()
    last_digits = {side: {file.stem[7] for file in tmp_path.rglob(f"{side}/demo_*.npz")} for side in ("train", "val")}
    assert last_digits == {"train": set("01235678"), "val": {"9"}}
