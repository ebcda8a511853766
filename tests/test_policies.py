"""Policies in a world model: scoring, filming, saving their episodes, and training one."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import scipy.stats
import torch
from helpers import ROOT, peer_python, run, run_sh
from hypothesis import given
from hypothesis import strategies as st

from parts.trials.scores import rank_correlation
from support import policies
from support.errors import InputError

POLICIES = """import threading
import numpy as np
def act(frames, instruction):
    return np.array([1.0, 0.0])
def chase(frames, instruction, *, state):
    print("chasing")
    return np.sign(state[2:4] - state[:2])
class Counter:
    def reset(self):
        self.calls = 0
    def __call__(self, frames, instruction):
        self.calls += 1
        return [[self.calls / 10, 0]] * (3 if "top" in instruction else 2)
class Locked(Counter):
    def __init__(self):
        self.lock = threading.Lock()
def moved_right(frames, instruction, state):
    return state[0] > 400
def vague(frames, instruction):
    return "yes"
def broken(frames, instruction):
    raise ValueError("a fault of its own")
"""
MAKE_ACT = """import sys, torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.factory import make_policy, make_pre_post_processors
dataset = LeRobotDataset("local/imagined", "imagined", delta_timestamps={"action": [0, 0.1]})
row = dataset[7]
assert (len(dataset), dataset.num_episodes, dataset.fps) == (14, 2, 10)
assert row["observation.images.top"].shape == (3, 64, 64) and row["observation.state"].shape == (5,)
assert row["task"].startswith("push the block") and row["action"].tolist() == [[1, 0], [1, 0]]
sizes = dict(chunk_size=4, n_action_steps=4, dim_model=16, n_heads=2, dim_feedforward=16, n_encoder_layers=1)
config = ACTConfig(**sizes, use_vae=False, pretrained_backbone_weights=None, device="cpu")
torch.manual_seed(0)
policy = make_policy(config, dataset.meta).eval()
dataset.meta.stats["action"]["std"] += 0.1
before, after = make_pre_post_processors(config, dataset_stats=dataset.meta.stats)
for part in (policy, before, after):
    part.save_pretrained("act")
first = {key: dataset[0][key] for key in config.input_features}
print([after(policy.select_action(before(first)))[0].tolist() for _ in range(4)])
"""


@pytest.fixture
def policy(tmp_path, cache_dir):
    """Runs policies in the demo model."""
    (tmp_path / "a.py").write_text(POLICIES)

    def score(*words, **options):
        defaults = ["--episodes=4", "--frames=3", "--videos=0", "--cache", cache_dir, "--json=scores.json"]
        done = run("tools/policy.py", *defaults, *words, "demo", cwd=tmp_path, **options)
        return done if options else json.loads((tmp_path / "scores.json").read_text())

    return score


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=3))
def test_the_rank_correlation_is_scipys(pairs):
    first, second = np.array([(0, 1), (1, 0), *pairs]).T
    assert rank_correlation(first, second) == pytest.approx(scipy.stats.spearmanr(first, second).statistic)


def test_the_demo_model_ranks_policies_as_the_true_world_does(policy, cached):
    names = [f"{ROOT}/docs/demo_policies.py:{name}" for name in ("still", "chase", "expert")]
    result = policy(*names, "recorded", "--episodes=30", "--frames=25")
    assert result["rank_correlation"] > 0.7 and result["mean_gap"] < 0.12
    still, _, expert, recorded = result["policies"]
    assert still["success_interval"][1] < expert["success_interval"][0]
    world = cached("world:push:1").source
    in_the_data = [world.episode(int(name[-6:])).solved[1:51].any() for name in result["starts"]]
    assert recorded["true_success_by_episode"] == in_the_data


def test_no_video_is_written_over_by_another_policy(policy, tmp_path):
    (tmp_path / "other").mkdir()
    for copy in ("b.py", "other/b.py"):
        (tmp_path / copy).write_text(POLICIES)
    for names in (["a.py:act"], ["b.py:act", "other/b.py:act"], ["b.py:act"], ["a.py:act", "random"]):
        policy(*names, "--videos=1", "--episodes=1", "--frames=1", "--out=v")
    names = {"act_0.mp4", "b-act_0.mp4", "b-act-2_0.mp4", "random_0.mp4"}
    assert {file.name for file in (tmp_path / "v").glob("*.mp4")} == names


@pytest.mark.parametrize(
    "words", [["a.py:Counter"], ["a.py:Locked"], ["a.py:Counter", "--policy_python", sys.executable]]
)
def test_each_episode_has_its_own_memory_and_its_own_chunks(words, policy, cached, tmp_path):
    policy(*words, "--save_dataset=imagined", "--episodes=8", "--true_world=false")
    cache = cached(tmp_path / "imagined", size=(64, 64), frame_stride=2)
    tops = ["top" in instruction for instruction in cache.index["instruction"]]
    assert 0 < sum(tops) < 8
    for episode, is_top in enumerate(tops):
        np.testing.assert_allclose(cache.actions(episode)[1:, 0, 0], [0.1, 0.1, 0.2] if is_top else [0.1, 0.2, 0.3])
    assert cache.source.names_of(cache.source.state_keys)[0] == "disc x" and not np.isnan(cache.success(0)).any()


def test_a_users_function_judges_the_model_and_the_world_keeps_its_own_word(policy):
    plain, judged = (policy("a.py:act", "--frames=16", *words) for words in ([], ["--success=a.py:moved_right"]))
    assert judged["policies"][0]["success"] > 0.7 > plain["policies"][0]["success"]
    assert judged["policies"][0]["true_success_by_episode"] == plain["policies"][0]["true_success_by_episode"]


def test_json_alone_goes_to_the_standard_output(tmp_path, cache_dir):
    (tmp_path / "a.py").write_text(POLICIES)
    words = ["policy", "a.py:chase", "demo", "--episodes=1", "--frames=1", "--cache", cache_dir, "--json"]
    command = ["bash", ROOT / "run.sh", *words]
    done = subprocess.run(["env", f"PYTHON={sys.executable}", *command], cwd=tmp_path, capture_output=True, text=True)
    assert json.loads(done.stdout)["policies"][0]["policy"] == "a.py:chase" and "chasing" in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a.py:act", "missing.py:act"], "missing.py:act is not FILE.py:FUNCTION"),
        (["a.py:act:best.pt"], "act must take one argument, and return the policy"),
        (["a.py:np"], "is not a function"),
        (["a.py:act", "--success=a.py:vague"], "a bool or a probability, not 'yes'"),
        (["a.py:vague"], "actions (n, 2), not a str"),
        (["a.py:act", "--save_dataset=."], "never written over"),
        (["a.py:act", "--embodiment=x"], "the held-out episodes have dataset 0, 2 actions"),
        (["a.py:nothing", "--policy_python", sys.executable], "has no function nothing"),
        (["a.py:act", "--policy_python=nowhere"], "cannot be run"),
        ([f"agent:{ROOT}/tools/demo.pt"], "is not from `run.sh agent`"),
    ],
)
def test_bad_input_is_refused(words, message, policy):
    policy(*words, status=2).refused(message)


def test_a_fault_in_another_python_is_shown(policy):
    assert "a fault of its own" in policy("a.py:broken", "--policy_python", sys.executable, status=2).text


def test_lerobot_loads_imagined_episodes_and_its_policy_acts_in_the_model(policy, cached, tmp_path):
    python = peer_python("lerobot")
    policy("a.py:act", "--save_dataset=imagined", "--episodes=2")
    env = {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "1"}
    made = subprocess.run([python, "-c", MAKE_ACT], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert made.returncode == 0, made.stderr
    policy("act", status=2).refused("give --policy_python")
    policy("act", "--policy_python", python, "--save_dataset=again", "--episodes=2")
    actions = cached(tmp_path / "again").actions(0)[1:5, 0]
    np.testing.assert_allclose(actions, json.loads(made.stdout.splitlines()[-1]), atol=1e-4)


def test_an_agent_that_learns_in_the_model_does_better_in_the_true_world(policy, world_model, tmp_path, cache_dir):
    words = ["--max_steps=1200", "--horizon=4", "--train_episodes=100", "--episodes=60", "--cache", cache_dir]
    run_sh("agent", "demo", *words, cwd=tmp_path)
    scores = json.loads((tmp_path / "out/demo/agent-0/scores.json").read_text())
    agent, random, _ = scores["policies"]
    assert agent["true_success"] >= random["true_success"] + 0.2
    (again,) = policy("agent:out/demo/agent-0", "--episodes=60", f"--frames={scores['frames']}")["policies"]
    assert again["true_success_by_episode"] == agent["true_success_by_episode"]
    run("tools/agent.py", "demo", *words, cwd=tmp_path, status=2).refused("holds an agent already")
    run("tools/policy.py", "agent:out/demo/agent-0", world_model, cwd=tmp_path, status=2).refused("another codec")


def test_an_agent_learns_discrete_actions_from_a_reward(train, tmp_path):
    words = ["--data=gym:dot_envs:Keys-v0:40", "--max_steps=150", "--batch_size=12", "--log_every=0"]
    shutil.copy(ROOT / "tests/dot_envs.py", tmp_path)
    train("ctrlworld", tmp_path / "w", *words, cwd=tmp_path)
    words = ["--max_steps=60", "--batch_size=16", "--frames=8", "--horizon=3", "--width=32", words[0]]
    run("tools/agent.py", tmp_path / "w", *words, cwd=tmp_path)
    agent, random, _ = json.loads((tmp_path / "w/agent-0/scores.json").read_text())["policies"]
    assert agent["true_return"] > 1.5 * random["true_return"]


CHUNK = np.float32([[1, 0], [0, 1]])


@pytest.mark.parametrize(
    "answer",
    [torch.tensor(CHUNK, requires_grad=True).bfloat16(), torch.tensor(CHUNK)[None], {"actions": CHUNK}, (CHUNK, None)]
    + [list(torch.tensor(CHUNK)), ((1, 0), (0, 1)), (CHUNK, torch.zeros(2), torch.zeros(1))],
)
def test_a_policy_may_answer_as_its_library_does(answer):
    np.testing.assert_array_equal(policies.checked(answer, 2), CHUNK)


def test_actions_that_are_not_finite_or_in_other_units_are_named(world_model, tmp_path):
    with pytest.raises(InputError, match="not finite"):
        policies.checked(CHUNK * np.nan, 2)
    (tmp_path / "p.py").write_text("def pixels(frames, instruction): return [400, 100]")
    text = run("tools/policy.py", "p.py:pixels", "recorded", world_model, "--frames=2", cwd=tmp_path).text
    assert text.count("far outside") == 1 and "100% of the actions of p.py:pixels are far outside" in text
    assert re.search(r"[xy] ranges from 400 to 400, and in the data from", text)
