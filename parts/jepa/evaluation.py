"""The JEPA's held-out scores, each beside its baselines, and its pictures."""

import colorsys
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ImageOps
from torch import Tensor

import data
from model import safe_norm
from parts.jepa.planner import act, embed_episodes, encode_frames, fit_trm, fit_whitening, plan, walk
from sources import Canvas, Environment, Source, State, World
from support import metrics, ranks, video
from support.errors import require
from support.flags import Args
from support.logger import say
from support.policies import user_code
from support.run import Run

Read = Callable[[data.Window, np.random.Generator], data.Sample]
# fmt: off
# summary.json keeps these beside the planning scores.
PROTOCOL_FLAGS = (
    "goal_steps", "budget", "hard_budget", "frame_stride", "horizon", "replan_every", "cem_samples", "cem_iterations",
    "cem_elites", "cem_correlation", "keep_deadline", "trm",
)
# fmt: on


def fit_protocol(args: Args, source: Source) -> None:
    """A Gymnasium environment's steps may be of any length, so it has its own stride, and goals are 5 frames away."""
    if source.format == "Gymnasium" and (args.is_default("frame_stride") or not args.frame_stride):
        stride = source.usual_stride
        for name, value in {"frame_stride": stride, "goal_steps": 5 * stride, "budget": 10 * stride}.items():
            if args.is_default(name) or not getattr(args, name):
                setattr(args, name, value)


def goal_pairs(val: data.Windows, world: Environment, args: Args, hard: bool) -> list[tuple[State, State]]:
    """Held-out starts and goals, always the same. A hard goal comes from any held-out frame."""
    cache = val.caches[0]
    gap = 0 if hard else max(1, round(args.goal_steps / cache.stride))
    windows = data.Windows(val.caches, val.of_dataset(0), gap + 1)
    if not len(windows) or (hard and not isinstance(world, World)):
        return []

    def state_at(window: data.Window, row: int) -> State:
        return world.state_at(window.fact("item"), row * cache.stride, cache.state(window.episode)[row])

    counts = world.is_hard if hard else world.is_task
    rng = np.random.default_rng(0)
    pairs = []
    for _ in range(100 * args.eval_episodes):
        first = windows.draw(rng)
        second = windows.draw(rng) if hard else first
        start = state_at(first, first.start)
        goal = state_at(second, second.start + gap)
        if counts(start, goal):
            pairs.append((start, goal))
        if len(pairs) == args.eval_episodes:
            break
    return pairs


def world_to_plan_in(val: data.Windows, args: Args) -> Environment | None:
    """The first dataset, if it can be stepped and has goals, under its own rule for reaching one or --goal_rule."""
    source = val.caches[0].source
    if not (isinstance(source, Environment) and args.eval_episodes):
        require(not args.goal_rule, "--goal_rule needs --eval_episodes, and a world:NAME or gym:ID as the first --data")
        return None
    world: Any = source
    if args.goal_rule:
        rule = user_code.named_in_file(args.goal_rule)
        require(callable(rule), f"--goal_rule {args.goal_rule} is not a function")
        world = copy.copy(source) if isinstance(source, World) else source  # a world's episodes may use its own rule
        world.reached = lambda state, goal: bool(rule(source.observe(state), source.observe(goal)))
    if goal_pairs(val, world, args, hard=False):
        return world
    problem = f"no held-out episode has a goal that is --goal_steps {args.goal_steps} away, and not reached at once"
    require("goal_steps" not in args.given, problem)
    say(f"no plans are carried out: {problem}")
    return None


def reaches_by_chance(world: Environment, start: State, goal: State, budget: int, seed: int) -> bool:
    path = [start]
    actions = world.random_actions(budget, np.random.default_rng(seed))
    walk(world, world.simulator(start), path, actions, goal)
    return world.reached(path[-1], goal)


def planning_scores(model: Any, val: data.Windows, world: Environment, args: Args) -> dict[str, float]:
    usual = goal_pairs(val, world, args, hard=False)
    trials = {"success": (usual, args.budget, args.trm)}
    if args.trm != "none":
        hard = goal_pairs(val, world, args, hard=True)
        trials["success_hard"] = (hard, args.hard_budget, args.trm)
        trials["success_hard_no_trm"] = (hard, args.hard_budget, "none")
    successes = metrics.Averages()
    details = metrics.Averages()
    for name, (pairs, budget, trm) in trials.items():
        for first in ranks.share(range(0, len(pairs), 10)):
            some = pairs[first : first + 10]
            paths = act(model, world, some, budget, trm, seed=first, scores=details if name == "success" else None)
            for index, (path, (start, goal)) in enumerate(zip(paths, some), first):
                successes.add(name, torch.tensor(world.reached(path[-1], goal)), index)
                if name != "success_hard_no_trm":  # its goals are success_hard's
                    by_chance = reaches_by_chance(world, start, goal, budget, index)
                    successes.add(f"{name}_random", torch.tensor(by_chance), index)
    scores = successes.result() | details.result()
    for name, (pairs, _, _) in trials.items():
        if len(pairs):
            low, high = metrics.wilson(scores[name], len(pairs))
            scores[f"interval/{name}_low"] = low
            scores[f"interval/{name}_high"] = high
    return scores | {"episodes": len(usual)}


def embeddings_and_states(model: Any, windows: data.Windows) -> tuple[Tensor, Tensor, list[int]]:
    """Of frames spread over the first dataset, where the state is finite. With each one's episode."""
    chosen = data.Windows(windows.caches, windows.of_dataset(0), 1).spread(8 if model.args.smoke else 2000)
    frames = np.stack([window.cache.frames(window.episode)[window.start, 0] for window in chosen])
    states = torch.tensor(np.stack([window.cache.state(window.episode)[window.start] for window in chosen]))
    finite = states.isfinite().all(1)
    episodes = [window.episode for window, is_finite in zip(chosen, finite) if is_finite]
    return encode_frames(model, frames).cpu().double()[finite], states.double()[finite], episodes


def probe_r2(model: Any, train: data.Windows, val: data.Windows) -> list[tuple[int, Tensor]]:
    """Each held-out frame's episode, and how much of the state's variance a ridge regression explains in it."""
    x, y, _ = embeddings_and_states(model, train)
    x_val, y_val, episodes = embeddings_and_states(model, val)
    mean = x.mean(0)
    deviation = x.std(0) + 1e-12
    x = (x - mean) / deviation
    x_val = (x_val - mean) / deviation
    weights = torch.linalg.solve(x.T @ x + 1e-3 * len(x) * torch.eye(x.shape[1]), x.T @ (y - y.mean(0)))
    errors = (x_val @ weights + y.mean(0) - y_val).square()
    varies = y_val.var(0) > 1e-10
    return list(zip(episodes, (1 - errors / y_val.var(0, correction=0))[:, varies].mean(1)))


@torch.no_grad()
def evaluate(
    model: Any,
    train: data.Windows,
    val: data.Windows,
    world: Environment | None,
    read_window: Read,
    loss: Callable[[data.Batch], Tensor],
) -> dict[str, float]:
    args = model.args
    device = model.device
    history = args.history_size
    if args.whiten_cost:
        fit_whitening(model, train)
    if args.trm != "none":
        fit_trm(model, train)

    def read(window: data.Window, rng: np.random.Generator) -> data.Sample:
        other = read_window(val.draw(rng), rng)
        return read_window(window, rng) | {"other_actions": other["actions"]}

    averages = metrics.Averages()
    size = min(args.batch_size * ranks.size(), 128)  # SIGReg and the negatives depend on it, so it is the total batch
    for windows, batch in data.eval_batches(val.spread(args.eval_batches * size), read, size, device):
        averages.add("loss", loss(batch).expand(len(batch["pixels"])))
        # With the window's last frame as the goal, its own actions should cost less than another window's.
        embeddings = model.encode(batch["pixels"])
        past = batch["actions"][:, : history - 1]
        candidates = torch.stack([batch["actions"], batch["other_actions"]], 1)[:, :, history - 1 :]
        own, other = model.cost(embeddings[:, :history], past, candidates, embeddings[:, -1], "none")["total"].T
        for window, is_right in zip(windows, torch.where(own == other, 0.5, (own < other).float())):
            averages.add("action_accuracy", is_right, window.key)
            averages.add("action_accuracy_chance", torch.tensor(0.5), window.key)
    scores = averages.result()

    state_widths = set(val.caches[0].index["state_dim"])
    if len(state_widths) == 1 and 0 not in state_widths:
        ranks.seed(device, args.seed)
        untrained = type(model)(args, model.action_width, model.action_choices).to(device).eval()
        if args.encoder == "points":
            untrained.set_background(data.median_image(train))
        probes = metrics.Averages()
        for name, encoder in {"probe_r2": model, "probe_r2_untrained": untrained}.items():
            for episode, share in probe_r2(encoder, train, val):
                probes.add(name, share, episode)
        scores |= probes.result()
    if world:
        scores |= planning_scores(model, val, world, args)
    return metrics.headlines_first(scores)


@torch.no_grad()
def plan_video(model: Any, val: data.Windows, world: Environment, args: Args) -> np.ndarray:
    """Four plans as they are carried out, each beside its goal, which is framed in green."""
    hard = [] if args.trm == "none" else goal_pairs(val, world, args, hard=True)[:2]
    pairs = goal_pairs(val, world, args, hard=False)[: 4 - len(hard)] + hard
    paths = act(model, world, pairs, args.hard_budget if hard else args.budget, args.trm, seed=0)

    def framed(state: State, colour: tuple[int, int, int]) -> np.ndarray:
        return np.asarray(ImageOps.expand(world.draw(state, world.cameras[0], 128), 4, colour))

    frames = []
    for t in range(max(map(len, paths)) + 10):
        tiles = []
        for path, (_, goal) in zip(paths, pairs):
            state = path[min(t, len(path) - 1)]
            tiles.append(np.hstack([framed(state, (128, 128, 128)), framed(goal, (40, 170, 90))]))
        frames.append(tiles)
    labels = [["plan", "goal"] * 2] * 2 if len(pairs) == 4 else [["plan", "goal"] * len(pairs)]
    return video.labelled(video.side_by_side(np.array(frames)), labels)


@torch.no_grad()
def plan_picture(model: Any, val: data.Windows, read_window: Read) -> np.ndarray:
    """With no world to act in. Each row is a start, the held-out frames nearest to the plan's steps, and the goal."""
    rng = np.random.default_rng(0)
    clips = data.collate([read_window(window, rng) for window in val.spread(64)])["pixels"].to(model.device)
    embeddings = torch.stack([model.encode(clip) for clip in clips])
    rows = slice(None, None, len(clips) // 4 + 1)
    start = embeddings[rows, :1]
    past = start.new_zeros(len(start), 0, model.action_width)
    generator = torch.Generator(model.device).manual_seed(0)
    actions = plan(model, start, past, embeddings[rows, -1], model.args.trm, generator)
    path = model.rollout(start, model.condition(actions))
    distances = (path[:, :, None] - embeddings.flatten(0, 1)).square().sum(-1)
    nearest = clips.flatten(0, 1)[distances.argmin(-1)]
    return video.grid(video.to_uint8(torch.cat([clips[rows, :1], nearest, clips[rows, -1:]], 1)))


@torch.no_grad()
def disc_picture(model: Any, val: data.Windows) -> np.ndarray:
    """Held-out episodes, from a dot at each start. Radii are the true ones; angles are in their main plane."""
    episodes = [model.tangents(episode)[0] for episode in embed_episodes(model, val, 300)[:12]]
    largest = safe_norm(torch.cat(episodes)).max()
    episodes = [(model.ball(u) if model.hyperbolic else u / largest).cpu() for u in episodes]
    plane = torch.linalg.svd(torch.cat(episodes), full_matrices=False).Vh[:2]
    canvas = Canvas(512, 512, corner=(-1.03, -1.03), span=2.06, background=(255, 255, 255))
    canvas.disc(0, 0, 1, (246, 246, 242), outline=(60, 60, 60))
    for index, places in enumerate(episodes):
        line = (F.normalize(places @ plane.T) * safe_norm(places)).tolist()
        red, green, blue = colorsys.hsv_to_rgb(index / len(episodes), 0.8, 0.8)
        colour = int(255 * red), int(255 * green), int(255 * blue)
        x, y = line[0]
        canvas.line(line, colour, width=2)
        canvas.disc(x, y, 0.02, colour)
    return np.asarray(canvas.finish())


def draw(run: Run, model: Any, val: data.Windows, world: Environment | None, read_window: Read) -> None:
    run.sample("disc", partial(disc_picture, model, val))
    if world:
        run.sample("plan", partial(plan_video, model, val, world, model.args), fps=10)
    else:
        run.sample("plan", partial(plan_picture, model, val, read_window))
