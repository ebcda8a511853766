"""Meta-World (arXiv 1910.10897), used as a real robot would be. This program runs in Meta-World's own Python.

python -m tools.bench.ranking.simulator TASK FOLDER PART

It records one part of a task's data, or measures the policies, and leaves alone what is there already.
"""

import itertools
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from metaworld.env_dict import ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE
from metaworld.policies import ENV_POLICY_MAP

from support.storage.files import atomic, to_json, write_text
from tools.bench.ranking.clones import CAMERAS, RECIPES, Clone
from tools.bench.ranking.protocol import COLLECTOR, EPISODES, FIRST_SEEDS, MAX_STEPS, SIZE

ACTION_REPEAT = 2
STEPS_AFTER_SUCCESS = 2


class Robot:
    def __init__(self, task: str) -> None:
        self.env = ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE[f"{task}-v3-goal-observable"](seed=0)
        self.env._freeze_rand_vec = False
        self.env.seeded_rand_vec = True
        self.expert = ENV_POLICY_MAP[f"{task}-v3"]()
        # Multisampling, shadows and reflections would make a CPU's renderer ten times slower.
        self.env.model.vis.quality.offsamples = 0
        self.renderer = mujoco.Renderer(self.env.model, SIZE, SIZE)
        self.renderer.scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False
        self.renderer.scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
        self.fixed_camera = mujoco.MjvCamera()  # its own corner cameras are far away, and upside down
        self.fixed_camera.lookat = [0, 0.68, 0.1]
        self.fixed_camera.distance = 0.8
        self.fixed_camera.azimuth = 160
        self.fixed_camera.elevation = -35

    def reset(self, seed: int) -> None:
        self.env.seed(seed)
        self.env.reset()
        self.observation, *_ = self.env.step(np.zeros(4))  # the goal's marker moves only with the first step

    def step(self, action: np.ndarray) -> bool:
        """Whether the task is done after it."""
        for _ in range(ACTION_REPEAT):
            self.observation, _, _, _, info = self.env.step(action)
        return bool(info["success"])

    @property
    def state(self) -> np.ndarray:
        """The hand's position and opening."""
        return self.observation[:4].astype(np.float32)

    def frames(self) -> np.ndarray:
        """(V, 3, H, W)."""
        pictures = []
        for camera in (self.fixed_camera, "gripperPOV"):
            self.renderer.update_scene(self.env.data, camera)
            pictures.append(self.renderer.render())
        return np.stack(pictures).transpose(0, 3, 1, 2)


Plan = Callable[[np.ndarray], np.ndarray]  # from the frames to the next actions (n, 4)


def record(robot: Robot, plan: Plan, seed: int, noise: float) -> dict[str, Any]:
    """One episode. `places` has the true positions of the object and the goal, which only the probe may read."""
    rng = np.random.default_rng(seed)
    robot.reset(seed)
    rows: dict[str, list[Any]] = {name: [] for name in ("frames", "state", "places", "actions")}
    success = [False]
    planned: list[np.ndarray] = []
    while True:
        rows["frames"].append(robot.frames())
        rows["state"].append(robot.state)
        rows["places"].append(robot.observation[[4, 5, 6, -3, -2, -1]])
        if len(rows["actions"]) == MAX_STEPS or sum(success) > STEPS_AFTER_SUCCESS:
            break
        planned = planned or list(plan(rows["frames"][-1]))
        action = np.clip(planned.pop(0) + noise * rng.normal(size=4), -1, 1).astype(np.float32)
        rows["actions"].append(action)
        success.append(robot.step(action) or success[-1])
    episode = {name: np.array(values) for name, values in rows.items()}
    views = episode.pop("frames").transpose(1, 0, 3, 4, 2)
    return episode | dict(zip(CAMERAS, views)) | {"success": np.array(success)}


def save(folder: Path, part: str, seed: int, episode: dict[str, Any]) -> None:
    """The episode comes last, so that one which is there has its places too."""
    with atomic(folder / f"places/{part}_{seed}.npy") as temporary, open(temporary, "wb") as file:
        np.save(file, episode.pop("places"))
    with atomic(folder / f"{part}/{part}_{seed}.npz") as temporary, open(temporary, "wb") as file:
        np.savez_compressed(file, **episode)


def record_part(robot: Robot, folder: Path, part: str) -> None:
    (folder / part).mkdir(exist_ok=True)
    (folder / "places").mkdir(exist_ok=True)
    collector = Clone.load(folder / f"policies/{COLLECTOR}.pt") if part == "policy" else None

    def plan(frames: np.ndarray) -> np.ndarray:
        if collector:
            return collector.act(frames, "", robot.state)
        if part == "random":
            return robot.env.np_random.uniform(-1, 1, (1, 4))
        return np.clip(robot.expert.get_action(robot.observation), -1, 1)[None]

    seeds = [int(file.stem.rpartition("_")[2]) for file in (folder / part).glob("*.npz")]
    for seed in itertools.count(max(seeds, default=FIRST_SEEDS[part] - 1) + 1):
        if len(seeds) == EPISODES[part]:
            break
        noise = {"policy": 0.2 * (seed % 3), "random": 0.0}.get(part, 0.1)
        episode = record(robot, plan, seed, noise)
        if part != "demo" or episode["success"].any():
            save(folder, part, seed, episode)
            seeds.append(seed)


def succeeds(robot: Robot, clone: Clone, seed: int) -> bool:
    robot.reset(seed)
    planned: list[np.ndarray] = []
    for _ in range(MAX_STEPS):
        planned = planned or list(clone.act(robot.frames(), "", robot.state))
        if robot.step(planned.pop(0)):
            return True
    return False


def measure_policies(robot: Robot, folder: Path, split: str) -> None:
    """From the starts of the expert's episodes in that split."""
    seeds = range(FIRST_SEEDS[split], FIRST_SEEDS[split] + EPISODES[split])
    for name in RECIPES:
        file = folder / f"policies/{name}-{split}.json"
        if not file.exists():
            clone = Clone.load(folder / f"policies/{name}.pt")
            write_text(file, to_json([succeeds(robot, clone, seed) for seed in seeds]))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Constant")  # the experts' actions are out of range until they are clipped
    task, folder, part = sys.argv[1:]
    robot = Robot(task)
    record_part(robot, Path(folder), part)
    if part in ("validation", "test"):
        measure_policies(robot, Path(folder), part)
    robot.renderer.close()
