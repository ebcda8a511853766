"""The benchmark of rankings: its scores, its policies, and with Meta-World its data."""

import subprocess
from argparse import Namespace

import numpy as np
import pytest
import torch
from helpers import PEERS, ROOT, peer_python
from scipy import stats

from tools.bench.ranking import clones, measure
from tools.bench.ranking.truth import Task


def test_mmrv_is_the_mean_of_each_policys_worst_misordering():
    true = np.array([0.1, 0.2, 0.9])
    assert measure.mmrv(true / 2, true) == 0
    assert measure.mmrv(np.array([0.3, 0.2, 0.9]), true) == pytest.approx((0.1 + 0.1 + 0) / 3)
    assert measure.mmrv(-true, true) == pytest.approx((0.8 + 0.7 + 0.8) / 3)


def test_pearson_is_scipys_and_a_model_that_ties_every_policy_gets_nothing():
    estimated, true = np.random.default_rng(0).random((2, 12))
    assert measure.pearson(estimated, true) == pytest.approx(stats.pearsonr(estimated, true).statistic)
    assert measure.pearson(np.zeros(12), true) == 0
    assert measure.mmrv(np.zeros(12), true) > 0.2


def test_direct_testing_gains_with_each_episode_until_it_has_seen_them_all():
    trials = np.random.default_rng(0).random((12, 40)) < np.linspace(0, 1, 12)[:, None]
    errors = [measure.direct_testing(trials, trials.mean(1), count)["error"] for count in (5, 20, 150, 480)]
    assert errors == sorted(errors, reverse=True) and errors[-1] == pytest.approx(0)


@pytest.mark.parametrize("is_diffusion", [False, True])
def test_a_clone_learns_what_its_camera_shows_and_always_answers_alike(is_diffusion, tmp_path, monkeypatch):
    monkeypatch.setitem(clones.RECIPES, "a", clones.Recipe(4, 120, ("wrist",), is_diffusion))
    files = [tmp_path / f"{index}.npz" for index in range(9)]
    for index, file in enumerate(files):
        wrist = np.full((3, 128, 128, 3), 255 * (index % 2), np.uint8)
        actions = np.full((2, 4), index % 2 - 0.5, np.float32)
        np.savez(file, fixed=0 * wrist, wrist=wrist, state=np.zeros((3, 4), np.float32), actions=actions)
    clones.train(tmp_path / "a.pt", files)
    assert clones.validation_loss(tmp_path / "a.pt", files) < 0.05  # which is 0.25 without the camera
    clone = clones.Clone.load(tmp_path / "a.pt")
    frames = torch.randint(256, (2, 3, 96, 96), dtype=torch.uint8).numpy()
    first, second = (clone.act(frames, "", np.zeros(4)) for _ in range(2))
    assert first.shape == (2, 4) and (first == second).all()


def test_recording_resumes_and_the_model_gets_no_place_of_an_object_and_no_reward(tmp_path, cached):
    python = peer_python("metaworld")
    task = Task("pick-place", Namespace(cache=tmp_path, peers=PEERS))
    task.folder.mkdir(parents=True)
    script = f"""
from pathlib import Path
from tools.bench.ranking import simulator
for folder, counts in (({str(task.folder)!r}, [1, 2]), ({str(tmp_path)!r}, [2])):
    for simulator.EPISODES["demo"] in counts:
        simulator.record_part(simulator.Robot("pick-place"), Path(folder), "demo")
"""
    subprocess.run([python, "-c", script], cwd=ROOT, env={"MUJOCO_GL": "egl"}, check=True)
    resumed, whole = (np.load(folder / "demo/demo_10001.npz") for folder in (task.folder, tmp_path))
    assert set(resumed) == {"fixed", "wrist", "state", "actions", "success"}
    assert np.allclose(resumed["state"], whole["state"], atol=1e-4)
    assert resumed["success"][-4:].tolist() == [False, True, True, True]
    cache = cached(task.dataset(0))
    assert cache.source.cameras == ["fixed", "wrist"] and cache.index["state_dim"] == [4, 4]
