"""A user's own simulators: a dot that actions move, seen from above."""

import gymnasium
import numpy as np
from gymnasium import spaces

SIDE = 32


class Dot(gymnasium.Env):
    """Three numbers move it: x, y, and both. It earns its x, and succeeds in the right half."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}
    observation_space = spaces.Box(0, SIDE, (2,))

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.action_space = spaces.Box(-3, 3, (3,))
        self.canvas = np.zeros((SIDE, SIDE, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.integers(4, 14, 2).astype(np.float32)
        return self.place.copy(), {}

    def move(self, action):
        return (action[:2] + action[2] / 3).round()

    def step(self, action):
        assert self.action_space.contains(action), action
        self.place = np.clip(self.place + self.move(action), 0, SIDE - 6).astype(np.float32)
        return self.place.copy(), float(self.place[0]), False, False, {"is_success": self.place[0] > SIDE / 2}

    def render(self):
        x, y = self.place.astype(int)
        self.canvas[:] = 0  # the same array every time
        self.canvas[y : y + 6, x : x + 6] = 255
        return self.canvas


class Keys(Dot):
    def __init__(self, render_mode=None):
        super().__init__(render_mode)
        self.action_space = spaces.Discrete(4, start=-1)

    def move(self, action):
        return [(3, 0), (-3, 0), (0, 3), (0, -3)][action + 1]


class Unseeded(Dot):
    def move(self, action):
        return np.random.default_rng().normal(0, 3, 2)


class Blind(Dot):
    def render(self):
        return None


for kind in (Dot, Keys, Unseeded, Blind):
    gymnasium.register(f"{kind.__name__}-v0", kind, max_episode_steps=30)
