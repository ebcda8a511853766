"""Starts and goals, and policies that are tried on them by stable-worldmodel's evaluator."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from sources import fit_all
from support.logger import progress
from tools.bench.blocks import BLOCK
from tools.bench.planning.task import BUDGET, GOAL_STEPS, SIDE, STORED, DrawSometimes, Task

STARTS = 200  # the published scores have 50
CLEAR_STARTS = 100

Stretch = np.ndarray  # (GOAL_STEPS + 1, S): recorded states, from a start to its goal


def stretches_of(episode: np.ndarray) -> list[Stretch]:
    return [episode[first : first + GOAL_STEPS + 1] for first in range(len(episode) - GOAL_STEPS)]


def published_starts(episodes: list[np.ndarray], count: int) -> list[Stretch]:
    """Every recorded step is equally likely, even if its goal is reached already."""
    stretches = [stretch for episode in episodes for stretch in stretches_of(episode)]
    return [stretches[place] for place in np.random.default_rng(42).permutation(len(stretches))[:count]]


def clear_starts(task: Task, episodes: list[np.ndarray], count: int) -> list[Stretch]:
    """One from each episode that has any, and so on in turn until there are enough."""
    rng = np.random.default_rng(42)
    ranked = []
    for episode in episodes:
        suitable = list(filter(task.suits_clear, stretches_of(episode)))
        ranked += [(turn, suitable[place]) for turn, place in enumerate(rng.permutation(len(suitable)))]
    return [stretch for _, stretch in sorted(ranked, key=lambda pair: pair[0])[:count]]


class Goals:
    """Stretches as the evaluator takes a dataset. It reads only the first and the last row of each."""

    def __init__(self, task: Task, stretches: list[Stretch]) -> None:
        self.task = task
        self.stretches = stretches
        self.column_names = ["pixels", *task.columns]

    def load_chunk(self, episodes: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> list[dict[str, Tensor]]:
        chunks = []
        for episode in episodes:
            states = self.stretches[episode][[0, -1]].astype(np.float64)
            pixels = torch.tensor(np.stack([self.task.picture(state) for state in states]))
            columns = {name: torch.tensor(states[:, part]) for name, part in self.task.columns.items()}
            chunks.append(columns | {"pixels": pixels.permute(0, 3, 1, 2)})
        return chunks


class UnderClear(gymnasium.Wrapper):
    """With CLEAR-LeWM's physics, an episode takes the whole budget, and keeps its states to be judged afterwards."""

    def __init__(self, env: gymnasium.Env, task: Task) -> None:
        super().__init__(env)
        self.task = task
        self.states: list[np.ndarray] = []
        task.mend_physics(env.unwrapped)

    def reset(self, **options: Any) -> Any:
        self.states = []
        return super().reset(**options)

    def step(self, action: Any) -> Any:
        observation, reward, _, truncated, info = super().step(action)
        self.states.append(self.task.state_of(self.unwrapped))
        return observation, reward, False, truncated, info


def holds(is_met: np.ndarray, steps: int) -> bool:
    return bool(sliding_window_view(is_met, steps).all(1).any())


def try_policy(task: Task, policy: Any, stretches: list[Stretch], under_clear: bool) -> dict[str, list[bool]]:
    """Whether each goal is reached: by the environment's own rule, or by both of CLEAR-LeWM's."""
    import stable_worldmodel as swm

    wrappers: list[Callable[..., Any]] = [partial(DrawSometimes, steps=range(GOAL_STEPS, BUDGET, GOAL_STEPS))]
    callables = [task.set_start]
    if under_clear:
        wrappers.append(partial(UnderClear, task=task))
    else:
        callables.append(task.set_goal)
    goals = Goals(task, stretches)
    results: dict[str, list[bool]] = {"moderate": [], "strict": []} if under_clear else {"success": []}
    world = swm.World(task.world, 1, (SIDE, SIDE), 2 * BUDGET, pre_wrappers=wrappers, **task.keywords)
    world.envs.action_space.seed(42)
    protocol = {"start_steps": [0], "goal_offset": GOAL_STEPS, "eval_budget": BUDGET, "callables": callables}
    for place, stretch in enumerate(progress(stretches, desc=f"trying the {policy.type} policy")):
        world.set_policy(policy)  # which forgets the rest of its last plan
        with redirect_stdout(io.StringIO()):  # its solver prints each plan's time
            outcome = world.evaluate(dataset=goals, episodes_idx=[place], **protocol)
        if under_clear:
            states = np.array(world.envs.envs[0].get_wrapper_attr("states"))
            results["moderate"].append(holds(task.meets_moderate(states, stretch[-1]), 1))
            results["strict"].append(holds(task.meets_strict(states, stretch[-1]), task.strict_steps))
        else:
            results["success"] += outcome["episode_successes"].tolist()
    world.close()
    return results


class Standardised:
    """The solver searches among standardised actions, and the policy turns those back."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.mean, self.deviation = (row.view(BLOCK, -1).mean(0).cpu().numpy() for row in model.action_stats[:2])

    def transform(self, actions: np.ndarray) -> np.ndarray:
        return (actions - self.mean) / self.deviation

    def inverse_transform(self, actions: np.ndarray) -> np.ndarray:
        return actions * self.deviation + self.mean

    def get_cost(self, info: dict[str, Any], candidates: Tensor) -> Tensor:
        mean, deviation = (candidates.new_tensor(row).tile(BLOCK) for row in (self.mean, self.deviation))
        return self.model.get_cost({name: info[name] for name in ("pixels", "goal")}, candidates * deviation + mean)


def planning_policy(model: Any) -> Any:
    """It sees the current picture and the goal's, and no state."""
    from stable_worldmodel.policy import PlanConfig, WorldModelPolicy
    from stable_worldmodel.solver import CEMSolver

    scaled = Standardised(model)
    solver = CEMSolver(scaled, num_samples=300, n_steps=30, topk=30, device=model.device, seed=42)
    config = PlanConfig(horizon=5, receding_horizon=5, action_block=BLOCK)
    shrink = partial(fit_all, height=STORED, width=STORED, how="crop")
    return WorldModelPolicy(solver, config, {"action": scaled}, {"pixels": shrink, "goal": shrink})


def outcomes(task: Task, episodes: list[np.ndarray], policy: Any, most: int | None) -> dict[str, list[bool]]:
    published = try_policy(task, policy, published_starts(episodes, most or STARTS), under_clear=False)
    return published | try_policy(task, policy, clear_starts(task, episodes, most or CLEAR_STARTS), under_clear=True)
