"""A LeRobot policy gets what it was trained on: its names, its shapes and its rate."""

import json
import os
import subprocess
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ROOT, peer_python, run

from sources.frames import fit as fitted
from support.errors import InputError
from support.policies.lerobot_policy import Camera, LeRobotPolicy

COUNTING = """from test_lerobot import StandIn
class Counting(StandIn):
    def __init__(self):
        super().__init__({"observation.state": (5,)}, n_obs_steps=2, n_action_steps=7)
    def plan(self):
        print("plan", len(self.plans))
        return [[0.3, 0.0]] * 7
"""


class StandIn(torch.nn.Module):
    """LeRobot's queues, as its Diffusion Policy keeps them. It remembers the observations behind each plan."""

    def __init__(self, shapes, n_obs_steps=1, n_action_steps=1, **config):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        features = {key: SimpleNamespace(shape=shape) for key, shape in shapes.items()}
        self.config = SimpleNamespace(input_features=features, **config)
        self.config.n_obs_steps = n_obs_steps
        self.config.n_action_steps = n_action_steps
        self.reset()

    def reset(self):
        self.seen = deque(maxlen=self.config.n_obs_steps)
        self.queue = deque()
        self.plans = []

    def plan(self):
        return [[len(self.plans), place] for place in range(self.config.n_action_steps)]

    def select_action(self, batch):
        self.seen.append(batch)
        if not self.queue:
            self.queue.extend(self.plan())
            self.plans.append(list(self.seen))
        return torch.tensor([self.queue.popleft()]).float()


def shown(policy, cameras, frames, before=None, state=None):
    LeRobotPolicy(policy, cameras, before).answer(frames, "", state, 1)
    return policy.plans[0][0]


@pytest.mark.parametrize(("stride", "used"), [(1, 8), (2, 6), (3, 6), (6, 6)])
def test_each_plan_sees_the_last_steps_at_their_true_spacing(stride, used):
    policy = StandIn({"observation.image": (3, 4, 4), "observation.state": (1,)}, n_obs_steps=3, n_action_steps=8)
    adapter = LeRobotPolicy(policy, [Camera("top")])
    steps = range(0, 24, stride)
    actions = [adapter.answer(np.full((1, 3, 4, 4), step, np.uint8), "", np.float32([step]), stride) for step in steps]
    assert np.concatenate(actions).tolist() == [list(divmod(step, used)) for step in range(24)]
    for now, seen in zip(range(used, 24, used), policy.plans[1:], strict=True):
        expected = pytest.approx([now - 2, now - 1, now])
        assert [each["observation.state"].item() for each in seen] == expected
        assert [255 * each["observation.image"].mean().item() for each in seen] == expected


def test_a_policy_that_plans_more_often_than_the_model_draws_is_warned_of(capsys):
    policy = StandIn({"observation.state": (1,)})
    adapter = LeRobotPolicy(policy, [])
    adapter.warn_of(3)
    assert "Raise its n_action_steps to 3" in capsys.readouterr().err
    for step in (0, 3):
        adapter.answer(np.zeros(0), "", np.float32([step]), 3)
    assert [seen[0]["observation.state"].item() for seen in policy.plans[3:]] == pytest.approx([3, 4, 5])


def test_in_the_true_world_it_sees_every_step(tmp_path, cache_dir):
    """It plans every 7 steps, which the model's stride of 2 does not divide."""
    (tmp_path / "p.py").write_text(COUNTING)
    words = ["p.py:Counting", "demo", "--episodes=1", "--frames=21", "--cache", cache_dir, "--json=s.json"]
    text = run("tools/policy.py", *words, cwd=tmp_path).text
    assert (text.count("plan 5"), text.count("plan 6")) == (2, 1)  # 42 steps take 7 plans of 6, and 6 of 7
    assert json.loads((tmp_path / "s.json").read_text())["policies"][0]["true_frames"] == 21


@pytest.mark.parametrize("fit", ["stretch", "pad", "crop"])
def test_a_policy_that_pads_gets_its_cameras_own_shape(fit):
    picture = np.zeros((48, 96, 3), np.uint8)
    picture[12:36, 36:60] = 255  # a square
    policy = StandIn({"observation.images.top": (3, 256, 256)}, resize_imgs_with_padding=(512, 512))
    seen = shown(policy, [Camera("top", (48, 96), fit)], fitted(picture, 64, 64, fit)[None])["observation.images.top"]
    assert seen.shape == (1, 3, 48, 96) and np.abs(seen[0, 0].numpy() - picture[..., 0] / 255).mean() < 0.02


def test_a_cameras_name_may_have_a_slash():
    policy = StandIn({f"observation.images.{name}": (3, 4, 4) for name in ("obs.left.rgb", "rgb")})
    frames = np.uint8([0, 255])[:, None, None, None] * np.ones((2, 3, 4, 4), np.uint8)
    seen = shown(policy, [Camera("rgb"), Camera("obs/left/rgb")], frames)
    assert (seen["observation.images.rgb"].mean(), seen["observation.images.obs.left.rgb"].mean()) == (0, 1)


def test_a_fine_tuned_policy_gets_the_names_that_its_preprocessor_renames():
    names = [f"observation.images.{name}" for name in ("camera1", "camera2", "camera3", "empty_camera_0")]
    policy = StandIn(dict.fromkeys(names, (3, 8, 8)) | {"observation.state": (6,)}, max_state_dim=32)

    class Preprocessor:
        renames = dict(zip(["observation.images.wrist", "observation.images.top"], names))
        steps = [SimpleNamespace(rename_map=renames)]

        def __call__(self, batch):
            return {self.renames.get(key, key): value for key, value in batch.items()}

    cameras = [Camera("observation.images.top"), Camera("observation.images.wrist")]
    frames = np.uint8([0, 255])[:, None, None, None] * np.ones((2, 3, 4, 4), np.uint8)
    seen = shown(policy, cameras, frames, Preprocessor(), np.full(7, 2.0))
    means = {key: value.mean().item() for key, value in seen.items() if key != "task"}
    assert means == pytest.approx({names[0]: 1, names[1]: 0, "observation.state": 2})
    with pytest.raises(InputError, match="wants observation.images.wrist"):
        LeRobotPolicy(policy, cameras[:1], Preprocessor())


def test_lerobots_own_policies_act_as_in_its_own_loop(tmp_path):
    checks = "diffusion_sees_the_true_speed relative_actions_keep_their_anchor a_lora_folder_acts_as_it_was_trained"
    command = [peer_python("lerobot"), ROOT / "tests/lerobot_checks.py", *checks.split()]
    env = os.environ | {"PYTHONPATH": str(ROOT), "HF_HOME": str(tmp_path / "hf")}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
