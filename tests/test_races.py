"""The benchmarks of quality for time: their scores, their referee, and their real sides if the peers are installed."""

import json
from argparse import Namespace

import numpy as np
import pytest
import torch
from helpers import PEERS, SHARED, peer_python, real_data, run

import train_jepa
from parts.jepa import evaluation
from tools.bench.__main__ import describe
from tools.bench.races import referee, tasks


@pytest.fixture
def bench(cache_dir, tmp_path):
    common = {"data": "world:push:12", "preset": "tiny", "device": "cpu", "precision": "fp32", "cache": str(cache_dir)}
    return Namespace(**common, out=str(tmp_path), test_cases=4, peer_minutes=None, seeds=3)


def test_a_rollout_is_scored_against_the_frames_that_its_actions_lead_to(bench):
    task = tasks.Rollouts(bench)
    world = task.cache.source
    states = [task.cache.state(window.episode)[window.start] for window in task.val.spread(4)]

    def simulated(start, actions):
        clips = []
        for state, blocks in zip(states, actions.view(4, 16, -1, 2).numpy()):
            step = world.simulator(np.array(state))
            clips.append([world.render([step(action) for action in block][-1], *task.size)[0] for block in blocks])
        return torch.tensor(np.array(clips)) / 255

    copied = task.score(lambda start, actions: start[:, None].expand(-1, 16, -1, -1, -1) / 255)
    assert 10 < copied["score"] <= copied["trivial"] < 30
    assert task.score(simulated)["score"] > copied["trivial"] + 15


def test_goals_are_the_trainers_own_and_standing_still_reaches_none(bench):
    task = tasks.Goals(bench)
    _, val = tasks.data.split([tasks.cache_of(task.args, (16, 16))], train_jepa.window_length(task.args))
    assert np.array_equal(task.pairs, evaluation.goal_pairs(val, task.world, task.args, hard=False))
    assert task.score(lambda pairs, seed: [[start] for start, _ in pairs])["score"] == 0
    assert task.score(lambda pairs, seed: [list(pair) for pair in pairs])["score"] == 1


def test_a_peer_is_offered_every_training_window_once_and_no_held_out_one(bench):
    task = tasks.Rollouts(bench)
    clips = tasks.Clips(task.train, 5, lambda window: (window.episode, window.start))
    expected = [(window.episode, start) for window in task.train.episodes() for start in range(window.end - 4)]
    assert [clips[index] for index in range(len(clips))] == expected
    assert not {episode for episode, _ in expected} & {window.episode for window in task.val.episodes()}


@pytest.fixture
def race_against(bench, monkeypatch):
    """The peer has this score in 20 minutes. Our default run takes 160 s, and scores 24 less the seed."""
    peer_runs = []

    def race(peer_score):
        def run_side(python, module, folder, settings):
            if module == "ours":
                return {"score": 24 * settings["share"] - settings["seed"], "seconds": 160 * settings["share"]}
            peer_runs.append(settings["seconds"])
            result = {"score": peer_score * settings["seconds"] / 1200, "trivial": 3, "seconds": settings["seconds"]}
            result |= {"version": "", "rates": [], "steps": []}
            folder.mkdir(parents=True)
            (folder / "result.json").write_text(json.dumps(result))
            return result

        monkeypatch.setattr(referee, "run_side", run_side)
        monkeypatch.setattr(referee, "pythons", lambda key, args: ("env/bin/python",) * 2)
        return referee.race("time_to_rollout", bench), peer_runs

    return race


def test_the_ratio_is_of_our_shortest_run_that_has_the_peers_score_and_the_peer_trains_once(race_against):
    result, _ = race_against(5)
    assert (result["low"], result["ratio"], result["high"]) == (15, 30, 30)
    assert result["our_scores"] == [6, 5, 10]
    assert race_against(5) == (result, [1200])


@pytest.mark.parametrize("score", [2, 3, 3.002])  # a collapsed dreamer4 was 0.002 dB above the mean picture
def test_a_peer_that_is_no_better_than_the_trivial_baseline_gets_no_ratio(race_against, score):
    result, peer_runs = race_against(score)
    assert "ratio" not in result and peer_runs == [1200, 160]
    assert result["scores_at_equal_time"] == pytest.approx([24, score * 160 / 1200])
    assert "no ratio, since the peer has not passed" in describe("time_to_rollout", result | {"ablation": False})


def test_a_shorter_race_keeps_the_whole_search_of_rates_while_it_fits():
    assert [tasks.trial_seconds(Namespace(seconds=seconds)) for seconds in (1200, 180, 6)] == [30, 30, 1]


def test_there_is_no_ratio_if_we_never_catch_up(race_against):
    result, _ = race_against(47)
    assert "ratio" not in result and result["our_scores"] == [48, 47, 46]


@real_data
def test_pusht_is_told_from_other_data():
    assert referee.is_pusht(str(SHARED / "zarr/pusht_cchi_v7_replay.zarr"))
    assert not referee.is_pusht("world:push:6")


@pytest.mark.parametrize("key, peer", [("time_to_rollout", "dreamer4"), ("time_to_plan", "lewm")])
def test_both_sides_of_a_race_train_and_are_scored_on_the_same_cases(key, peer, tmp_path):
    peer_python(peer)
    briefly = """
from tools.bench.races import referee
referee.SHARES = (0.002,)
referee.SHARE_FOR_EQUAL_TIME = 0.002
"""
    words = [key, "--data=world:push:12", "--peer_minutes=0.02", "--seeds=1", "--test_cases=2", "--peers", PEERS]
    assert f"{key}: " in run("tools/bench/__main__.py", *words, prelude=briefly, cwd=tmp_path).text
    results = {file.parent.name[:4]: json.loads(file.read_text()) for file in tmp_path.rglob("result.json")}
    assert results["ours"]["trivial"] == results["peer"]["trivial"]
    assert min(results["peer"]["steps"]) > 0 and results["ours"]["seconds"] > 0
