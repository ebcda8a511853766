"""Noisy replays of people's Push-T demonstrations, in stable-worldmodel's simulator. It runs in that peer's Python.

They stand in for DINO-WM's pusht_noise. A row is five steps: a frame, and the five relative actions that follow it.
"""

import math
import multiprocessing
import os
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sources import Environment, collected, fit, open_source
from support import ranks, video
from support.errors import require
from support.logger import progress
from support.storage.files import make_folder
from tools.bench.blocks import BLOCK, finish_dataset, write_blocks

DEMONSTRATIONS = 206
REACH = 100  # px, of a relative action of 1


class Demo(NamedTuple):
    number: int
    states: np.ndarray  # (T, 5): the pusher's x and y, and the block's x, y and angle
    targets: np.ndarray  # (T − 1, 2): where the pusher was sent

    @property
    def side(self) -> str:
        """One in ten is for tuning, and another one in ten is scored."""
        return {4: "test", 9: "val"}.get(self.number % 10, "train")


def demos_in(path: str) -> list[Demo]:
    """Only the published demonstrations are taken, since the split and the cached replays are of those."""
    source = open_source(path)
    problem = f"{path} is not Push-T: give Diffusion Policy's pusht_cchi_v7_replay.zarr as --data"
    require(len(source.names) == DEMONSTRATIONS and not isinstance(source, Environment), problem)
    episodes: list[Any] = [source.episode(index) for index in range(DEMONSTRATIONS)]
    require({(np.shape(each.state)[1:], np.shape(each.actions)[1:]) for each in episodes} == {((5,), (2,))}, problem)
    return [Demo(number, each.state, each.actions) for number, each in enumerate(episodes)]


@cache
def simulator(side: int) -> Any:
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    from stable_worldmodel.envs.pusht.env import PushT

    env = PushT(resolution=side)
    env.reset(seed=0)
    return env


def put(env: Any, state: np.ndarray) -> None:
    env._setup()  # a new space, with no contacts left over
    env._set_state(state.astype(np.float64))


def picture(state: np.ndarray, side: int) -> np.ndarray:
    """Of a state with the pusher at rest, which placing it does not move."""
    put(simulator(side), state[:5])
    return simulator(side).render()


def carried(place: np.ndarray, then: np.ndarray, now: np.ndarray) -> np.ndarray:
    """A place beside the block, moved along from one of its poses to another."""
    turn = now[2] - then[2]
    rotation = np.array([[math.cos(turn), -math.sin(turn)], [math.sin(turn), math.cos(turn)]])
    return now[:2] + rotation @ (place - then[:2])


def replay(demo: Demo, seed: int, side: int, stored: int = 0, stray: float = 70) -> dict[str, Any]:
    """States and actions at every step, and if `stored` is a size, a PNG at every fifth. Seed 0 has no noise.

    The pusher follows the block where that has drifted, so it keeps touching it as the person did. In some replays it
    strays by up to `stray` px: a model that has seen no misses lets the block go where people push it, touched or not.
    """
    rng = np.random.default_rng([demo.number, seed])
    white = rng.uniform(0, 20)  # px
    slow = stray * rng.random() ** 2
    first = int(rng.integers(BLOCK)) if seed else 0
    env = simulator(side)
    put(env, demo.states[first])
    states = [env._get_obs()]
    actions = []
    pngs = []
    drift = np.zeros(2)
    for step in range((len(demo.targets) - first) // BLOCK * BLOCK + 1):
        if stored and step % BLOCK == 0:
            pngs.append(video.as_png(fit(env.render(), stored, stored).transpose(1, 2, 0)))
        if first + step < len(demo.targets):
            target = demo.targets[first + step]
            if seed:
                drift = 0.9 * drift + math.sqrt(1 - 0.9**2) * rng.normal(0, slow, 2)
                following = carried(target, demo.states[first + step, 2:], states[-1][2:5])
                target = (following + drift + rng.normal(0, white, 2)).clip(10, 502)
            actions.append(((target - states[-1][:2]) / REACH).clip(-1, 1))
            states.append(env.step(actions[-1])[0]["state"])
    count = (len(demo.targets) - first) // BLOCK * BLOCK
    rows = {"state": states[: count + 1], "actions": actions[:count]}
    return {name: np.array(own, np.float32) for name, own in rows.items()} | {"pngs": pngs}


def clean_replays(path: str, split: str) -> list[dict[str, Any]]:
    """Of the demonstrations that a --split is scored on."""
    side = "test" if split == "test" else "val"
    return [replay(demo, 0, 224) for demo in demos_in(path) if demo.side == side]


def write_replay(folder: Path, side: int, stored: int, stray: float, job: tuple[Demo, int]) -> None:
    demo, seed = job
    file = folder / demo.side / f"demo_{demo.number:03d}_{seed:03d}.npz"
    if not file.exists():
        steps = replay(demo, seed, side, stored, stray)
        write_blocks(file, steps["pngs"], steps["state"], steps["actions"])


def make_dataset(folder: Path, demos: list[Demo], replays: int, side: int, stored: int, stray: float) -> None:
    """Drawn at `side` px and kept at `stored`. No replay of a test demonstration is in it."""
    if (folder / collected.ABOUT).exists():
        return
    jobs = [(demo, seed) for demo in demos for seed in range({"train": replays, "val": 2, "test": 0}[demo.side])]
    for name in ("train", "val"):
        make_folder(folder / name, "--out")
    with multiprocessing.get_context("spawn").Pool(ranks.cores()) as pool:
        written = pool.imap_unordered(partial(write_replay, folder, side, stored, stray), jobs, 16)
        list(progress(written, total=len(jobs), desc="replaying demonstrations"))
    finish_dataset(folder, "swm/PushT-v1")
