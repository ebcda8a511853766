import copy
import math
import subprocess

import geoopt
import h5py
import numpy as np
import pytest
import torch
from helpers import ROOT, SHARED, peer_python, real_data, rows, run, summary

import model
import train_jepa
from sources import open_source
from support.errors import InputError
from train_jepa import JEPA, sigreg

ONE = torch.tensor(1.0)


def minkowski(x, y):
    return (x[..., 1:] * y[..., 1:]).sum(-1) - x[..., 0] * y[..., 0]


def at_norm(norm, count=64, width=16):
    return norm * torch.nn.functional.normalize(torch.randn(count, width))


@pytest.mark.parametrize("c", [0.3, 1.0, 2.5])
def test_the_geometry_agrees_with_geoopt_in_float64(c):
    manifold = geoopt.Lorentz(k=torch.tensor(1 / c, dtype=torch.float64))
    c = torch.tensor(c, dtype=torch.float64)
    u, v = torch.randn(2, 20, 8, dtype=torch.float64) / 2
    x, y = (manifold.expmap0(torch.nn.functional.pad(w, (1, 0))) for w in (u, v))
    torch.testing.assert_close(model.exp_map(u, c), x)
    torch.testing.assert_close(minkowski(x, x), (-1 / c).expand(20))
    torch.testing.assert_close(model.pairwise_distance(u, v, c), manifold.dist(x[:, None], y[None]))
    in_ball = geoopt.PoincareBall(ONE.double()).dist(model.to_poincare(x, c), model.to_poincare(y, c)) / c.sqrt()
    torch.testing.assert_close(model.lorentz_distance(u, v, c), in_ball, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("norm", [0.0, 1.0, 5.0])
@pytest.mark.parametrize("gap", [0.0, 1e-3, 0.1])
def test_distances_stay_accurate_with_finite_gradients(norm, gap, autocast):
    u = at_norm(norm)
    v = model.cap_norm(u + at_norm(gap), 5).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        distance = model.pairwise_distance(u.requires_grad_(), v, ONE).diagonal()
    x, y = (model.exp_map(w.detach().double(), ONE.double()) for w in (u, v))
    exact = 2 * (minkowski(x - y, x - y).clamp_min(0).sqrt() / 2).asinh()
    torch.testing.assert_close(distance.double(), exact, rtol=2e-3, atol=1e-8 if gap else 1e-4)
    grads = torch.autograd.grad(distance.sum(), [u, v])
    assert all(grad.isfinite().all() and grad.norm(dim=1).max() < 20 for grad in grads)
    assert not gap or all((grad.norm(dim=1) > 0.99).all() for grad in grads)


def test_the_cone_loss_is_zero_inside_the_cone_and_positive_outside():
    def violations(parent, radius, angle):
        points = torch.tensor([[parent, 0], [radius * math.cos(angle), radius * math.sin(angle)]], requires_grad=True)
        angular, radial, _ = model.cone_violations(*points)
        assert torch.autograd.grad(angular + radial, points)[0].isfinite().all()
        return angular.item(), radial.item()

    assert violations(0.5, 0.7, 0.55) == violations(0.5, 0.7, 0) == violations(0.0, 0.7, 3) == (0, 0)
    assert violations(0.5, 0.7, 0.9) == pytest.approx((0.3, 0), abs=1e-5)  # the aperture at 0.5 is 0.6
    assert violations(0.5, 0.4, 0) == pytest.approx((0, 0.12), abs=1e-5)


def test_sigreg_is_small_on_gaussian_input_and_large_on_collapsed_input():
    directions = at_norm(1, 1024, 64)
    assert sigreg(torch.randn(256, 4, 64), directions).item() == pytest.approx(1.1, abs=0.2)
    assert sigreg(torch.zeros(256, 4, 64), directions) > 50


def test_sigreg_and_every_other_term_are_the_same_on_one_rank_and_on_two(train, tmp_path):
    train("jepa", tmp_path / "1", "--batch_size=8", "--learn_curvature", "--max_steps=2")
    train("jepa", tmp_path / "2", "--learn_curvature", "--max_steps=2", ranks=2)
    one, two = (rows(tmp_path / name)[0] for name in "12")
    terms = ["pred", "sigreg", "contrastive", "cone", "rollout", "rollout_hyp", "tangent", "radius"]
    for name in [*terms, "grad_norm", "negative_distance"]:
        assert one[name] == pytest.approx(two[name], rel=1e-4), name
    assert rows(tmp_path / "1")[1]["curvature"] != one["curvature"]


def test_tworoom_has_its_wall_and_door():
    world = open_source("world:tworoom:1")
    for y, end in ((150, 99.5), (49, 140)):
        step = world.simulator(np.array([90.0, y]))
        assert [step(np.array([3.0, 0])) for _ in range(10)][-1].tolist() == [end, y]
    assert world.is_hard(np.array([50, 150]), np.array([170, 150]))
    assert not world.is_hard(np.array([50, 49]), np.array([170, 49]))


@pytest.mark.parametrize("name", ["push", "tworoom"])
def test_a_worlds_actions_lead_to_its_next_states(name):
    world = open_source(f"world:{name}:3")
    episode = world.episode(2)
    step = world.simulator(episode.state[0])
    np.testing.assert_allclose([step(action) for action in episode.actions], episode.state[1:], atol=1e-3)
    assert np.ptp(episode.state[:, -2], axis=0) > 20  # in push, that is the block


@pytest.fixture(scope="module")
def planner(tmp_path_factory, train):
    out = tmp_path_factory.mktemp("jepa")
    words = "--data=world:tworoom:60 --height=32 --width=32 --history_size=1 --batch_size=48 --max_steps=200"
    train("jepa", out, *words.split(), "--eval_episodes=20", "--cem_iterations=5")
    return out


def test_a_short_run_plans_better_than_chance(planner):
    scores = summary(planner)["eval"]
    assert scores["success"] >= scores["success_random"] + 0.3
    assert scores["action_accuracy"] > 0.8
    assert summary(planner)["protocol"]["budget"] == 50
    assert {file.name for file in planner.glob("samples/*")} == {"plan_0000200.mp4", "disc_0000200.png"}


def test_get_cost_prefers_the_actions_that_reach_the_goal(planner):
    jepa = JEPA.load(planner / "best.pt")
    world = open_source("world:tworoom:1")
    start, goal = (
        torch.tensor(world.render(np.float32([60, y]), 64, 64)).expand(1, 3, 1, 3, 64, 64) for y in (100, 140)
    )
    candidates = torch.tensor([[0, 0.4], [0, -0.4], [0.4, 0]]).repeat(1, 5)[None, :, None].expand(1, 3, 4, 10)
    costs = jepa.get_cost({"pixels": start, "goal": goal}, candidates)
    assert costs.shape == (1, 3)
    assert costs.argmin() == 0
    torch.testing.assert_close(jepa.get_cost({"pixels": start / 255, "goal": goal / 255}, candidates), costs)


def test_stable_worldmodels_own_solver_plans_with_our_checkpoint(planner):
    script = """
import sys, numpy as np, torch
from sources import open_source
from tools.bench.peers import swm_solver
from train_jepa import JEPA
world, start, goal = open_source("world:tworoom:1"), np.float32([60, 100]), np.float32([60, 140])
info = {name: torch.tensor(world.render(s, 224, 224))[None] for name, s in (("pixels", start), ("goal", goal))}
step = world.simulator(start)
actions = swm_solver(JEPA.load(sys.argv[1]), "cpu").solve(info)["actions"].view(-1, 2).numpy()
print(any([world.reached(step(action), goal) for action in actions]))
"""
    done = subprocess.run(
        [peer_python("stable-worldmodel"), "-c", script, planner / "best.pt"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.stdout.endswith("True\n"), done.stdout + done.stderr


@pytest.mark.parametrize(
    "words",
    [
        "--geometry=lewm --trm=replace --trm_input=euclidean --encoder=vit --replan_every=1",
        "--geometry=euclidean --trm=add --stabilize=false --num_preds=2 --data=world:push:6 --rollout_warmup=3",
        "--trm=hybrid --trm_input=lorentz --rollout_hyp_weight=1 --tangent_weight=1 --radius_weight=1",
    ],
)
def test_every_mode_trains_and_plans(train, tmp_path, words):
    done = train(
        "jepa", tmp_path, "--smoke", "--eval_episodes=2", "--data=world:tworoom:40", "--max_episodes=0", *words.split()
    )
    scores = summary(tmp_path)["eval"]
    assert "WARNING" not in done.text
    assert None not in scores.values()
    assert "cost/trm" in scores
    assert ("success_hard" in scores, "cone" in rows(tmp_path)[0]) == ("push" not in words, "geometry" not in words)


def test_encode_reads_floats_as_it_reads_bytes_and_refuses_normalised_ones():
    jepa = JEPA(train_jepa.parse_args([]), 10).eval()
    pixels = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    for floats in (pixels / 255, pixels.float()):
        torch.testing.assert_close(jepa.encode(floats), jepa.encode(pixels))
    with pytest.raises(InputError, match="leave out any normalisation"):
        jepa.encode((pixels / 255 - 0.45) / 0.22)


@pytest.mark.parametrize("num_preds", [1, 2, 3])
def test_a_perfect_one_step_predictor_has_no_loss_at_any_num_preds(num_preds, monkeypatch):
    """In this world an embedding is a position, and an action is added to it."""
    args = train_jepa.parse_args([f"--num_preds={num_preds}", "--history_size=2"])
    jepa = JEPA(args, args.d_model)
    monkeypatch.setattr(train_jepa, "scaled_frames", lambda positions: positions.flatten(0, 1))
    jepa.encoder = jepa.projector = torch.nn.Identity()
    jepa.condition = lambda actions: actions
    jepa.predict = lambda positions, actions: positions + actions
    positions = torch.randn(4, train_jepa.window_length(args), args.d_model)
    terms, _ = train_jepa.loss_terms(jepa, positions, positions.diff(dim=1), at_norm(1, 8, args.d_model))
    assert max(terms["pred"], terms["tangent"], terms["rollout"]) < 1e-8


def test_a_rollout_of_zero_weight_leaves_no_trace():
    args = train_jepa.parse_args(["--geometry=lewm"])
    jepa = JEPA(args, 10)
    expected = copy.deepcopy(jepa)
    pixels = torch.randint(256, (4, 4, 3, 32, 32), dtype=torch.uint8)
    actions = torch.randn(4, 3, 10)
    jepa(pixels, actions, at_norm(1, 8, args.d_model))
    expected.predict(expected.encode(pixels)[:, :1], expected.condition(actions)[:, :1])
    torch.testing.assert_close(jepa.state_dict(), expected.state_dict())


def test_the_vit_takes_other_sizes():
    jepa = JEPA(train_jepa.parse_args(["--encoder=vit"]), 10).eval()
    assert jepa.encode(torch.zeros(2, 3, 48, 64, dtype=torch.uint8)).shape == (2, 32)


@pytest.mark.parametrize("last", [np.nan, 777.0])
def test_an_episodes_last_action_is_never_used(tmp_path, cached, last):
    """galilai-group/stable-worldmodel 293."""
    actions = np.arange(33.0).reshape(3, 11, 1)
    actions[:, -1] = last
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["pixels"] = np.zeros((33, 3, 32, 32), np.uint8)
        file["action"] = actions.reshape(33, 1)
        file["ep_len"] = [11] * 3
        file["ep_offset"] = [0, 11, 22]
    cache = cached(tmp_path / "a.h5", frame_stride=5)
    assert len(cache.lengths) == 3
    assert cache.actions(1)[1:].ravel().tolist() == list(range(11, 21))
    assert cache.flat["actions"].max() == 31


@real_data
def test_it_probes_a_real_files_state(tmp_path):
    done = run(
        "train_jepa.py", "--data", SHARED / "hdf5/tworoom_v005.h5", "--max_steps=2", "--eval_batches=1", cwd=tmp_path
    )
    assert summary(tmp_path / "out/jepa")["eval"]["probe_r2_untrained"] > 0
    assert "plan_0000002.png" in done.text


def test_what_was_trained_before_there_was_a_choice_of_activation_keeps_gelu(train, tmp_path):
    train("jepa", tmp_path / "new")
    train("jepa", tmp_path / "old", "--cnn_activation=gelu")
    for file in tmp_path.glob("old/*.pt"):
        saved = torch.load(file)
        del saved["args"]["cnn_activation"], saved["args"]["legacy"]
        torch.save(saved, file)
    for name, activation, layer in [("new", "relu", torch.nn.ReLU), ("old", "gelu", torch.nn.GELU)]:
        best = tmp_path / name / "best.pt"
        assert isinstance(JEPA.load(best).encoder[1], layer)
        for words in ([f"--out={best.parent}"], [f"--out={tmp_path / 'tuned'}", f"--init={best}"]):
            assert train_jepa.parse_args(words).cnn_activation == activation
