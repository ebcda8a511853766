"""Our adapter against LeRobot's own classes and its own loop. test_lerobot.py runs this in LeRobot's Python."""

import sys

import numpy as np
import torch
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.diffusion.configuration_diffusion import DiffusionConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from lerobot.processor.relative_action_processor import AbsoluteActionsProcessorStep, RelativeActionsProcessorStep

from support.policies.lerobot_policy import Camera, LeRobotPolicy, is_lerobot, read_folder

PICTURE = "observation.images.top"
CAMERAS = [Camera("top")]
COMMON = {
    "input_features": {
        PICTURE: PolicyFeature(FeatureType.VISUAL, (3, 64, 64)),
        "observation.state": PolicyFeature(FeatureType.STATE, (2,)),
    },
    "output_features": {"action": PolicyFeature(FeatureType.ACTION, (2,))},
    "pretrained_backbone_weights": None,
    "device": "cpu",
}
ACT = {"dim_model": 16, "n_heads": 2, "dim_feedforward": 16, "n_encoder_layers": 1, "use_vae": False}


def made(config):
    torch.manual_seed(0)
    stats = {"mean": torch.zeros(1), "std": torch.ones(1), "min": -torch.ones(1), "max": torch.ones(1)}
    stats = dict.fromkeys(("observation.state", "action"), stats) | {PICTURE: stats}
    return get_policy_class(config.type)(config).eval(), *make_pre_post_processors(config, dataset_stats=stats)


def seen_at(step):
    """Pictures and states that change at a steady rate, so that interpolating them is exact."""
    return np.full((1, 3, 64, 64), 5 * step, np.uint8), np.float32([0.04, -0.02]) * step


def ours(parts, stride, steps):
    policy, before, after = parts
    adapter = LeRobotPolicy(policy, CAMERAS, before, after)
    torch.manual_seed(1)
    looks = map(seen_at, range(0, steps, stride))
    return np.concatenate([adapter.answer(frames, "", state, stride) for frames, state in looks])


def theirs(parts, steps):
    policy, before, after = parts
    policy.reset()
    torch.manual_seed(1)
    actions = []
    for frames, state in map(seen_at, range(steps)):
        batch = {PICTURE: torch.tensor(frames) / 255, "observation.state": torch.tensor(state)[None], "task": [""]}
        actions.append(after(policy.select_action(before(batch)))[0].numpy())
    return np.stack(actions)


def diffusion_sees_the_true_speed():
    sizes = {"down_dims": (8, 16), "n_groups": 4, "horizon": 16, "num_inference_steps": 2, "crop_shape": None}
    parts = made(DiffusionConfig(**COMMON, **sizes, n_action_steps=8))
    np.testing.assert_allclose(ours(parts, 1, 24), theirs(parts, 24), atol=1e-5)
    strided = ours(parts, 6, 24)
    parts[0].config.n_action_steps = 6  # whole strides
    np.testing.assert_allclose(strided, theirs(parts, 24), atol=1e-4)


def relative_actions_keep_their_anchor():
    policy, before, after = made(ACTConfig(**COMMON, **ACT, chunk_size=8, n_action_steps=8))
    offsets = {stride: ours((policy, before, after), stride, 16) for stride in (1, 2)}
    relative = RelativeActionsProcessorStep(enabled=True)
    before.steps = [relative, *before.steps]
    after.steps = [*after.steps, AbsoluteActionsProcessorStep(enabled=True, relative_step=relative)]
    anchors = np.stack([seen_at(step // 8 * 8)[1] for step in range(16)])
    for stride, own in offsets.items():
        np.testing.assert_allclose(ours((policy, before, after), stride, 16), own + anchors, atol=1e-5)


def a_lora_folder_acts_as_it_was_trained():
    from peft import LoraConfig

    policy, before, after = made(ACTConfig(**COMMON, **ACT, chunk_size=4, n_action_steps=4))
    policy.save_pretrained("base")
    without = theirs((policy, before, after), 4)
    policy.config.pretrained_path = "base"
    adapted = policy.wrap_with_peft(LoraConfig(r=2, target_modules=["action_head"], init_lora_weights=False))
    for part in (adapted, policy.config, before, after):
        part.save_pretrained("lora")
    expected = theirs((adapted, before, after), 4)
    assert is_lerobot("lora") and np.abs(expected - without).max() > 1e-2
    np.testing.assert_allclose(ours(read_folder("lora"), 1, 4), expected, atol=1e-5)


for check in sys.argv[1:]:
    globals()[check]()
