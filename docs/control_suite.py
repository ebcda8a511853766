"""DeepMind Control from pixels, for Gymnasium: gym:docs.control_suite:cartpole-swingup. It needs `dm_control`.

As in Dreamer's protocol, pictures have 64 px and each action is repeated twice. The observation is empty, so that no
state can reach a dataset or a policy. To spare a CPU's renderer, there are no shadows or reflections.
"""

from typing import Any

import gymnasium
import numpy as np
from dm_control import mujoco, suite

SIDE = 64
ACTION_REPEAT = 2
NOTHING = np.empty(0, np.float32)


class ControlSuite(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, domain: str, task: str, render_mode: str | None = None) -> None:
        self.env = suite.load(domain, task)
        self.render_mode = render_mode
        self.metadata = self.metadata | {"render_fps": 1 / self.env.control_timestep() / ACTION_REPEAT}
        spec = self.env.action_spec()
        self.action_space = gymnasium.spaces.Box(np.float32(spec.minimum), np.float32(spec.maximum), spec.shape)
        self.observation_space = gymnasium.spaces.Box(NOTHING, NOTHING)

        model = self.env.physics.model
        model.vis.global_.offheight = SIDE
        model.vis.global_.offwidth = SIDE
        model.light_castshadow[:] = False
        model.mat_reflectance[:] = 0
        model.vis.quality.numslices = 12  # a round shape's facets, which take most of the time to draw
        model.vis.quality.numstacks = 6
        model.vis.quality.numquads = 1
        self.camera = mujoco.Camera(self.env.physics, SIDE, SIDE, camera_id=2 if domain == "quadruped" else 0)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.env.task.random.seed(self.np_random.integers(2**32))
        self.env.reset()
        return NOTHING, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        steps = [self.env.step(action) for _ in range(ACTION_REPEAT)]
        return NOTHING, sum(step.reward for step in steps), False, steps[-1].last(), {}

    def render(self) -> Any:
        return self.camera.render()


for domain, task in suite.BENCHMARKING:
    name = f"{domain}-{task}".replace("_", "-")
    gymnasium.register(name, ControlSuite, max_episode_steps=500, kwargs={"domain": domain, "task": task})
