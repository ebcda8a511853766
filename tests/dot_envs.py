"""A user's own simulators: a dot that actions move, seen from above."""

import gymnasium
import numpy as np
import torch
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


class Cliff(Keys):
    """Every step earns 1, until it falls off the left."""

    def step(self, action):
        place, *_ = super().step(action)
        return place, 1.0, bool(place[0] < 3), False, {}


class Corner(Keys):
    """Every step costs 1. Three keys of four send it back, so random actions stay at the left edge."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.float32([0, 13])
        return self.place.copy(), {}

    def move(self, action):
        return [(2, 0), (-3, 0), (-3, 0), (-3, 0)][action + 1]

    def step(self, action):
        place, *_ = super().step(action)
        return place, -1.0, False, False, {}


class Unseeded(Dot):
    def move(self, action):
        return np.random.default_rng().normal(0, 3, 2)


class Swing(Dot):
    """A pendulum, which goes on whatever is done."""

    def move(self, action):
        self.speed += (13 - self.place) / 20 + action[:2] / 30
        return self.speed

    def reset(self, *, seed=None, options=None):
        self.speed = np.zeros(2)
        return super().reset(seed=seed)


class Blind(Dot):
    def render(self):
        return None


class Batched(Dot):
    """As ManiSkill gives it: tensors with a batch axis of 1."""

    def reset(self, *, seed=None, options=None):
        place, info = super().reset(seed=seed)
        return torch.tensor(place)[None], info

    def step(self, action):
        *values, info = super().step(action)
        return *(torch.tensor(value)[None] for value in values), {"success": torch.tensor([bool(info["is_success"])])}

    def render(self):
        return torch.tensor(super().render())[None]


class SeedMethod(Dot):
    def seed(self, seed):
        self.np_random = np.random.default_rng(seed)

    def reset(self, *, seed=None, options=None):
        return super().reset()


class OldStep(Dot):
    def step(self, action):
        place, reward, done, _, info = super().step(action)
        return place, reward, done, info


class OldReset(Dot):
    def reset(self):
        return super().reset(seed=0)[0]


class WithMode(Dot):
    observation_space = spaces.Dict(image=spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8), mode=spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"image": self.render(), "mode": 0}, {}

    def step(self, action):
        _, *rest = super().step(action)
        return {"image": self.render(), "mode": 0}, *rest


class Endless(Dot):
    def step(self, action):
        place, *_ = super().step(action)
        return place, 1.0, False, False, {}


class OwnClock(Endless):
    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.steps += 1
        assert self.steps <= 700
        return *super().step(action)[:3], self.steps == 700, {}


class Terse(Dot):
    """It mentions success only when there is one."""

    def step(self, action):
        *values, info = super().step(action)
        return *values, {"success": True} if info["is_success"] else {}


class Shared(Dot):
    """All copies move one dot, as they do with PyBullet's default client."""

    place = property(lambda self: Shared.only, lambda self, value: setattr(Shared, "only", value))


class SameStep(Dot):
    """As Isaac Lab does, it resets in the step that succeeds."""

    def step(self, action):
        place, reward, _, _, info = super().step(action)
        if not info["is_success"]:
            return place, reward, False, False, info
        return self.reset()[0], reward, True, False, {"final_obs": place, "final_info": info}


gymnasium.register("Endless-v0", Endless)
gymnasium.register("OwnClock-v0", OwnClock)
gymnasium.register("Suite-v0", lambda task, render_mode: Dot(render_mode), max_episode_steps=30)
for kind in (Terse, Shared, SameStep, Corner):
    gymnasium.register(f"{kind.__name__}-v0", kind, max_episode_steps=30)
for kind in (Dot, Keys, Cliff, Unseeded, Swing, Blind, Batched, SeedMethod, OldStep, OldReset, WithMode):
    gymnasium.register(f"{kind.__name__}-v0", kind, max_episode_steps=30)
