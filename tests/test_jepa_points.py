"""The JEPA's recipe for pushing: points, dense windows, and the planner's options."""

import json
import math
import subprocess

import numpy as np
import pytest
import torch
from helpers import PEERS, ROOT, SHARED, peer_python, real_data, rows, run

import data
import train_jepa
from parts.jepa import planner
from sources import open_source
from train_jepa import JEPA

pytestmark = pytest.mark.quick


def points_model(*words):
    return JEPA(train_jepa.parse_args(["--encoder=points", *words]), 10).eval()


def test_a_point_moves_with_the_thing_that_it_has_found_and_ignores_the_background():
    encoder = points_model().encoder
    for layer in (encoder.patch_embed, encoder.to_maps):
        torch.nn.init.ones_(layer.weight)
    torch.nn.init.zeros_(encoder.patch_embed.bias)
    encoder.background.normal_(std=5)
    frames = encoder.background.repeat(2, 1, 1, 1)
    frames[0, :, 10:12, 10:12] += 1
    frames[1, :, 14:16, 20:22] += 1
    before, after = encoder(frames).view(2, 2, -1)[..., 0]
    pixels_to_a_unit = (32 - 2) / 2  # from the first cell's centre to the last one's is 2
    torch.testing.assert_close((after - before) * pixels_to_a_unit, torch.tensor([4.0, 10.0]), atol=0.01, rtol=0)


def test_dense_windows_start_at_every_step_keep_their_actions_and_stay_out_of_the_held_out_set(cached):
    cache = cached("world:push:12", frame_stride=5)
    train, val = data.split([cache], 3)
    dense = data.at_every_step(train, [data.with_every_frame(cache)])
    items = [{window.fact("item") for window in windows.episodes()} for windows in (dense, train, val)]
    assert items[0] == items[1] and not items[0] & items[2]

    world = open_source("world:push:12")
    rng = np.random.default_rng(0)
    starts = set()
    for _ in range(30):
        window = dense.draw(rng)
        episode = world.episode(window.fact("item"))
        sample = train_jepa.read_window(3, window, rng, skip=5)
        frames = [world.render(state, 32, 32)[0] for state in episode.state[window.start :: 5][:3]]
        np.testing.assert_array_equal(sample["pixels"], frames)
        np.testing.assert_allclose(sample["actions"], episode.actions[window.start :][:10].reshape(2, 10))
        starts.add(window.start % 5)
    assert starts == set(range(5))


def test_every_start_of_a_window_is_paired_with_its_own_actions(monkeypatch):
    """In this world an embedding is a position, and an action is added to it."""
    model = points_model("--history_size=2")
    monkeypatch.setattr(train_jepa, "scaled_frames", lambda positions: positions.flatten(0, 1))
    model.encoder = model.projector = torch.nn.Identity()
    model.condition = lambda actions: actions
    model.predict = lambda positions, actions: positions + actions
    positions = torch.randn(4, train_jepa.window_length(model.args), model.args.d_model)
    terms, stats = train_jepa.loss_terms(model, positions, positions.diff(dim=1), torch.eye(model.args.d_model))
    assert terms["rollout"] < 1e-8 and stats["positive_distance"] < 1e-3 < stats["negative_distance"]


def test_whitening_makes_slow_and_fast_directions_change_alike(monkeypatch):
    model = points_model("--d_model=2", "--stabilize=false", "--max_tangent_norm=20")
    turn = torch.linalg.qr(torch.randn(2, 2)).Q
    episodes = list((torch.randn(50, 40, 2) * torch.tensor([0.1, 0.03])).cumsum(1) @ turn)
    monkeypatch.setattr(planner, "embed_episodes", lambda *_: episodes)
    planner.fit_whitening(model, None)
    points = torch.stack(episodes)
    slowest, fastest = torch.linalg.eigvalsh((points @ model.whitening).diff(dim=1).flatten(0, 1).T.cov())
    assert fastest / slowest == pytest.approx(1, abs=0.1)
    torch.testing.assert_close((points @ model.whitening).norm(), points.norm())


@pytest.mark.parametrize(("keeps", "horizons"), [(True, [3, 2, 1, 3]), (False, [3, 3, 3, 3])])
def test_a_kept_deadline_shortens_each_plan_until_it_has_passed(monkeypatch, keeps, horizons):
    model = points_model(f"--keep_deadline={keeps}", "--horizon=3")
    world = open_source("world:push:1")
    world.reached = lambda state, goal: False
    plans = []
    plan = planner.plan
    monkeypatch.setattr(planner, "plan", lambda *words: plans.append(plan(*words)) or plans[-1])
    start = np.float64([100, 100, 300, 300, 0])
    with torch.no_grad():
        (path,) = planner.act(model, world, [(start, start)], budget=20, trm="none", seed=0)
    assert [plan.shape[1] for plan in plans] == horizons and len(path) == 21


@pytest.mark.parametrize("correlation", [0.0, 0.9, 1.0])
def test_smooth_noise_has_the_covariance_of_an_ar1_process_in_each_coordinate(correlation):
    noise = planner.smooth(torch.randn(20_000, 2, 3 * 2), 3, correlation)
    lags = (torch.arange(6)[:, None] - torch.arange(6)).abs()
    expected = torch.kron(correlation**lags, torch.eye(2))
    torch.testing.assert_close(noise.flatten(1).T.cov(), expected, atol=0.04, rtol=0)


def test_points_train_alike_on_one_rank_and_on_two_and_load_with_their_cost(train, tmp_path):
    words = ["--data=world:push:6", "--encoder=points", "--max_steps=2"]
    train("jepa", tmp_path / "1", *words, "--batch_size=8")
    train("jepa", tmp_path / "2", *words, ranks=2)
    one, two = (rows(tmp_path / name)[1] for name in "12")
    for name in ("loss", "sigreg", "contrastive", "rollout", "grad_norm"):
        assert one[name] == pytest.approx(two[name], rel=1e-3), name
    model = JEPA.load(tmp_path / "2/best.pt")
    assert model.args.encoder == "points" and not model.whitening.equal(torch.eye(model.args.d_model))
    assert model.plan(*np.zeros((2, 48, 48, 3), np.uint8)).shape == (25, 2)


def test_a_batchs_statistics_stop_shifting_the_points_after_a_quarter_of_the_steps(train, tmp_path):
    train("jepa/points", tmp_path, "--max_steps=8", "--save_every=1", "--keep=0", "--eval_every=4")
    first, frozen, last = (JEPA.load(tmp_path / f"step_{step:07d}.pt").projector[0] for step in (1, 2, 8))
    assert not first.running_mean.equal(frozen.running_mean)
    assert frozen.running_mean.equal(last.running_mean) and frozen.running_var.equal(last.running_var)
    assert not frozen.weight.equal(last.weight)


@real_data
def test_gym_pusht_follows_the_recorded_actions_and_carries_out_plans(tmp_path):
    python = peer_python("gym-pusht")
    words = ["--data", SHARED / "zarr/pusht_cchi_v7_replay.zarr", "--max_episodes=12", "--max_steps=2"]
    run("train_jepa.py", *words, "--eval_batches=1", "--cem_iterations=1", "--out=run", cwd=tmp_path)
    command = [python, "-m", "tools.pusht", tmp_path / "run", "--eval_episodes=6", "--peers", PEERS]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for scores in json.loads((tmp_path / "run/pusht/scores.json").read_text()).values():
        assert scores["success_recorded"] == 1 > scores["success"]
    assert (tmp_path / "run/pusht/plan.mp4").stat().st_size


def test_the_push_t_rule_takes_angles_round_the_circle_and_the_pusher_only_if_asked():
    from tools.pusht import PushT

    goal = np.array([100, 100, 300, 300, 0.1])
    state = np.array([200, 100, 310, 300, math.tau - 0.1])
    assert PushT(with_pusher=False).reached(state, goal) and not PushT(with_pusher=True).reached(state, goal)
    assert not PushT(with_pusher=False).reached(state - [0, 0, 0, 0, 0.2], goal)


def test_coverage_is_the_foregrounds_squared_distance_from_its_nearest_point():
    encoder = points_model().encoder
    pixels = torch.zeros(2, 3, 32, 32)  # the second frame is all background
    pixels[0, :, :2, :2] = 3
    pixels[0, :, :2, -2:] = -1
    ys = [-1.0, -1.0, *[1.0] * 6]
    xs = [-1.0, 0.5, *[0.0] * 6]
    points = torch.tensor([ys + xs] * 2, requires_grad=True)
    loss = encoder.coverage(pixels, points)
    assert loss.item() == pytest.approx(0.25 * 0.5**2 / 2)
    loss.backward()
    assert points.grad.nonzero().tolist() == [[0, 9]] and points.grad[0, 9] < 0


@pytest.mark.parametrize("past_actions, changed", [(False, [1]), (True, [1, 2])])
def test_with_past_actions_a_block_also_conditions_the_next_step_and_no_other(past_actions, changed):
    model = points_model(f"--past_actions={past_actions}")
    actions = torch.randn(3, 5, 10)
    others = actions.clone()
    others[:, 1] += 1
    differs = (model.condition(actions) != model.condition(others)).any(2).any(0)
    assert differs.nonzero().flatten().tolist() == changed
