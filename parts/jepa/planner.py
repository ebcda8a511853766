"""Planning with a JEPA: the cross-entropy method, what its cost is fitted to, and carrying plans out in a world."""

import math
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
from model import cap_norm, exp_map, mlp
from sources import Environment, Simulator, State, fit_all
from support import checkpoints, flags, metrics, ranks
from support.errors import require
from support.flags import Switch, integer, real
from support.logger import note
from support.storage import scripts


def add_flags(parser: flags.ArgumentParser) -> None:
    group = parser.add_argument_group("planning")
    group.add_argument("--eval_episodes", type=integer(), default=100, help="goals in an evaluation; 0 plans none")
    group.add_argument("--goal_steps", type=integer(1), default=25, help="steps from an initial state to its goal")
    group.add_argument("--budget", type=integer(1), default=50, help="steps allowed to reach a goal")
    group.add_argument("--goal_rule", type=flags.function, help="FILE.py:FUNCTION(state, goal): whether it is reached")
    group.add_argument("--hard_budget", type=integer(1), default=150, help="steps allowed for a goal behind the wall")
    group.add_argument("--horizon", type=integer(1), default=5, help="blocks of --frameskip actions in a plan")
    group.add_argument("--replan_every", type=integer(1), help="blocks carried out before the next plan")
    group.add_argument(
        "--keep_deadline", action=Switch, help="each new plan ends when the first one did, so that it arrives"
    )
    group.add_argument("--cem_samples", type=integer(2), help="candidates in a round of the cross-entropy method")
    group.add_argument("--cem_iterations", type=integer(1), help="rounds of the cross-entropy method")
    group.add_argument("--cem_elites", type=integer(2), help="candidates that shape the next round")
    group.add_argument(
        "--cem_correlation", type=real(0, 1), help="correlation of consecutive actions' noise; else measured"
    )
    group.add_argument("--cost_last", type=real(), default=1.0, help="weight of the last squared distance to the goal")
    group.add_argument("--cost_min", type=real(), help="weight of the least squared distance along a plan")
    group.add_argument("--cost_mean", type=real(), help="weight of the mean squared distance along a plan")
    group.add_argument("--cost_progress", type=real(), help="weight of steps that move away from the goal")
    group.add_argument("--cost_cone", type=real(), help="weight of the goal being outside a step's cone")
    group.add_argument("--cost_margin", type=real(), default=0.0, help="the progress that each step is asked for")

    group = parser.add_argument_group("trajectory reachability metric (TRM)", "The learned time between two frames.")
    group.add_argument(
        "--trm", choices=["none", "replace", "add", "hybrid"], default="none", help="how it enters the cost"
    )
    group.add_argument("--trm_input", choices=["euclidean", "tangent", "lorentz"], default="tangent", help="its input")
    group.add_argument("--trm_weight", type=real(), help="its weight in the cost; by default 0.5, and 4 for hybrid")
    parser.add_constants("trm_steps", "trm_expectile", "trm_noise")


def check_args(args: flags.Args) -> None:
    require(args.cem_elites <= args.cem_samples, "--cem_elites is above --cem_samples")
    args.refuse_unless(args.cost_progress, "cost_margin", "--cost_progress is 0")
    args.refuse_unless(args.trm != "none", "trm_input", "add --trm hybrid")
    args.refuse_unless(args.trm in ("add", "hybrid"), "trm_weight", "add --trm hybrid")


def trm_head(width: int) -> nn.Sequential:
    return mlp(4 * (width + 1), 256, 256, 1)


def trm_features(model: Any, embeddings: Tensor) -> Tensor:
    """(..., D + 1): what the reachability metric reads. Only a Lorentz point has the extra coordinate."""
    if model.args.trm_input == "euclidean":
        return F.pad(embeddings.float(), (1, 0))
    tangents, _ = model.tangents(embeddings)
    if model.args.trm_input == "lorentz":
        return exp_map(cap_norm(tangents, model.args.max_tangent_norm), model.c)
    return F.pad(tangents, (1, 0))


def reachability(model: Any, a: Tensor, b: Tensor) -> Tensor:
    """The learned time from one frame's features to another's, as a share of an episode."""
    mean, deviation = model.trm_stats
    a, b = torch.broadcast_tensors((a - mean) / deviation, (b - mean) / deviation)
    time_between = model.trm(torch.cat([a, b, a - b, (a - b).abs()], -1))
    return F.softplus(time_between.float())[..., 0]


def time_to_goal(model: Any, ends: Tensor, goal: Tensor) -> Tensor:
    """(B, S), from the embeddings (B, S, D) at which plans end to those of their goals, (B, D)."""
    return reachability(model, trm_features(model, ends), trm_features(model, goal)[:, None])


def z_scores(costs: Tensor) -> Tensor:
    return F.layer_norm(costs, costs.shape[-1:], eps=1e-12)


def with_trm(cost: Tensor, times: Tensor, how: str, weight: float | None) -> Tensor:
    if how == "add":
        return cost + (0.5 if weight is None else weight) * times
    if how == "hybrid":  # between z-scores, the cost would outvote a detour at a weight of 0.5
        return z_scores(cost) + (4.0 if weight is None else weight) * z_scores(times)
    return times


def last_actions(actions: Tensor, args: Namespace) -> Tensor:
    """Of (B, T, A), those between the frames that the predictor can still see."""
    return actions[:, max(0, actions.shape[1] + 1 - args.history_size) :]


def smooth(noise: Tensor, frameskip: int, correlation: float) -> Tensor:
    """White noise on blocks (..., horizon, A) → an AR(1) process over their actions, of the same variance."""
    steps = torch.arange(noise.shape[-2] * frameskip, device=noise.device)
    mixing = (correlation ** (steps[:, None] - steps).abs()).tril()
    mixing[:, 1:] *= math.sqrt(1 - correlation**2)
    return (mixing @ noise.view(*noise.shape[:-2], len(steps), -1)).view_as(noise)


@torch.no_grad()
def plan(
    model: Any,
    context: Tensor,
    past: Tensor,
    goal: Tensor,
    trm: str,
    generator: torch.Generator,
    rest: Tensor | None = None,
) -> Tensor:
    """The cross-entropy method, for a batch of goals at once. Returns raw actions (B, horizon, A).

    Given the `rest` of an earlier plan, it searches around that, for a plan of the same length.
    """
    args = model.args
    horizon = args.horizon if rest is None else rest.shape[1]
    if model.action_choices is not None:
        return plan_discrete(model, model.action_choices, context, past, goal, trm, generator, horizon)
    mean, deviation, least, greatest = model.action_stats
    if rest is not None:
        mean = rest[:, None]
    shape = (len(goal), args.cem_samples, horizon, model.action_width)
    for _ in range(args.cem_iterations):
        noise = torch.randn(shape, generator=generator, device=goal.device)
        if args.cem_correlation:
            noise = smooth(noise, model.frameskip, args.cem_correlation)
        noise[:, 0] = 0  # the best plan so far stays in the running
        candidates = torch.addcmul(mean, deviation, noise)
        costs = model.cost(context, past, candidates, goal, trm)["total"]
        best = costs.topk(args.cem_elites, largest=False).indices
        elites = candidates.take_along_dim(best[:, :, None, None], 1)
        mean = elites.mean(1, keepdim=True)
        deviation = elites.std(1, keepdim=True)
    return mean[:, 0].clamp(least, greatest)


def plan_discrete(
    model: Any,
    choices: Tensor,
    context: Tensor,
    past: Tensor,
    goal: Tensor,
    trm: str,
    generator: torch.Generator,
    horizon: int,
) -> Tensor:
    """The same method, with a categorical distribution for each step in place of a Gaussian."""
    args = model.args
    steps = model.action_width // choices.shape[1]
    shape = (len(goal), args.cem_samples, horizon, steps, len(choices))
    shares = goal.new_ones(len(goal), 1, *shape[2:])
    elites = None
    for _ in range(args.cem_iterations):
        gumbel = -torch.empty(shape, device=goal.device).exponential_(generator=generator).log()
        drawn = (shares.log() + gumbel).argmax(-1)  # (B, S, horizon, steps)
        if elites is not None:
            drawn[:, 0] = elites[:, 0]  # the best plan so far stays in the running
        costs = model.cost(context, past, choices[drawn].flatten(-2), goal, trm)["total"]
        best = costs.topk(args.cem_elites, largest=False).indices
        elites = drawn.take_along_dim(best[:, :, None, None], 1)
        shares = F.one_hot(elites, len(choices)).sum(1, keepdim=True) + 0.1  # so that no choice is ruled out for good
    assert elites is not None
    return choices[elites[:, 0]].flatten(-2)


def cost_of_candidates(model: Any, info: dict[str, Any], candidates: Tensor) -> Tensor:
    """The body of `JEPA.get_cost`."""
    args = model.args
    width = candidates.shape[-1]
    problem = f"candidates must be {model.action_width} wide, frameskip × actions, not {width}"
    require(width == model.action_width, problem)
    history = torch.as_tensor(info.get("action_history", candidates[:, :, :0]))
    past = last_actions(history[:, 0].to(model.device).float(), args)
    context = fit_all(info["pixels"][:, 0, -1 - past.shape[1] :], args.height, args.width, args.fit)
    goal = fit_all(info["goal"][:, 0, -1:], args.height, args.width, args.fit)
    embeddings = model.encode(torch.cat([context, goal], 1).to(model.device))
    costs = model.cost(embeddings[:, :-1], past, candidates.to(model.device).float(), embeddings[:, -1], args.trm)
    return costs["total"].to(candidates.device)


def plan_between_images(model: Any, frame: Any, goal: Any, seed: int) -> np.ndarray:
    """The body of `JEPA.plan`."""
    args = model.args
    start, end = (fit_all(image, args.height, args.width, args.fit).to(model.device) for image in (frame, goal))
    fits = start.shape == end.shape and start.ndim <= 4
    require(fits, "plan takes an image and a goal image, or as many of the one as of the other")
    context = model.encode(start.view(-1, 1, *start.shape[-3:]))
    past = context.new_zeros(len(context), 0, model.action_width)
    generator = torch.Generator(model.device).manual_seed(seed)
    blocks = plan(model, context, past, model.encode(end.view(-1, *end.shape[-3:])), args.trm, generator)
    return blocks.reshape(*start.shape[:-3], args.horizon * model.frameskip, -1).cpu().numpy()


def load(cls: type, kind: str, path: str | Path, script: scripts.Choice) -> Any:
    """The body of `JEPA.load`."""
    saved = checkpoints.load(path, kind)
    with scripts.preferring(script):
        network = scripts.class_for(cls, saved)
    model = network(Namespace(**saved.args), saved.model["action_stats"].shape[1], saved.model.get("action_choices"))
    checkpoints.load_weights(model, saved.model, str(path))
    if model.args.trm != "none" and saved.progress.evaluated != saved.step:
        note(f"{path} was saved between evaluations, so it plans without --trm. --eval_only fits and saves that.")
        model.args.trm = "none"
    return model


def encode_frames(model: Any, frames: np.ndarray) -> Tensor:
    return torch.cat([model.encode(part.to(model.device)) for part in torch.tensor(frames).split(128)])


def embed_episodes(model: Any, windows: data.Windows, frames: int) -> list[Tensor]:
    """Whole episodes, spread over the set, of about `frames` frames together."""
    episodes = list(windows.episodes())
    total = sum(window.end - window.first for window in episodes)
    return [
        encode_frames(model, window.cache.frames(window.episode)[window.first : window.end, 0])
        for window in episodes[:: total // frames + 1]
    ]


def fit_whitening(model: Any, train: data.Windows) -> None:
    """Make tangents change equally fast in all directions, at the same overall size.

    Otherwise a plan serves what is quick, such as the robot itself, and neglects what is slow to move.
    """
    episodes = [model.tangents(episode)[0].cpu().double() for episode in embed_episodes(model, train, 10_000)]
    tangents = torch.cat(episodes)
    changes = torch.cat([episode.diff(dim=0) for episode in episodes])
    if not (changes.isfinite().all() and changes.any()):
        return
    variances, directions = torch.linalg.eigh(changes.T @ changes)
    whitening = directions * (variances + 0.01 * variances.mean()).rsqrt() @ directions.T
    model.get_buffer("whitening").copy_(whitening * tangents.norm() / (tangents @ whitening).norm())


def fit_trm(model: Any, train: data.Windows) -> None:
    """The trajectory reachability metric (arXiv 2605.22164): regress the time between two frames of one episode.

    An expectile below 0.5 fits the short times more than the mean, and noise on the inputs keeps false minima away.
    """
    args = model.args
    episodes = embed_episodes(model, train, 50_000)
    features = trm_features(model, torch.cat(episodes))
    lengths = np.array([len(episode) for episode in episodes])
    starts = lengths.cumsum() - lengths
    deviation = features.std(0).mean() + 1e-8
    model.trm_stats[0] = features.mean(0)
    model.trm_stats[1] = deviation

    rng = np.random.default_rng(args.seed)
    ranks.seed(model.device, args.seed)
    model.trm.load_state_dict(trm_head(args.d_model).state_dict())  # from scratch each time
    optimizer = torch.optim.AdamW(model.trm.requires_grad_().parameters(), fused=True)
    with torch.enable_grad():
        for step in range(args.trm_steps):
            optimizer.param_groups[0]["lr"] = 4e-3 * (1 - step / args.trm_steps)
            chosen = rng.integers(len(lengths), size=256)
            gaps = rng.integers(lengths[chosen])  # the gap is drawn first, so long ones are as common as short ones
            first = starts[chosen] + rng.integers(lengths[chosen] - gaps)
            pairs = rng.permuted(np.stack([first, first + gaps]), axis=0)  # in either order
            a, b = features[torch.from_numpy(pairs).to(model.device)]
            target = torch.from_numpy(np.float32(gaps / lengths.max())).to(model.device)
            jitter = args.trm_noise * deviation * torch.randn_like(a)
            excess = reachability(model, a + jitter, b) - target
            weights = torch.where(excess > 0, 1 - args.trm_expectile, args.trm_expectile)
            (weights * excess.square()).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    for parameter in model.trm.requires_grad_(False).parameters():
        parameter.copy_(ranks.mean(parameter))  # GPUs do not add in a fixed order


def walk(world: Environment, step: Simulator, path: list[State], actions: np.ndarray, goal: State) -> None:
    """Extend a path of states by these actions, until it reaches the goal."""
    for action in actions:
        if not world.reached(path[-1], goal):
            path.append(step(action))


def act(
    model: Any,
    world: Environment,
    pairs: Sequence[tuple[State, State]],
    budget: int,
    trm: str,
    seed: int,
    scores: metrics.Averages | None = None,
) -> list[list[State]]:
    """Carry out plans, from starts to goals. Each path ends at its goal, or when the budget does."""
    args = model.args
    frameskip = model.action_width // world.action_dim

    def see(states: Any) -> Tensor:
        frames = np.stack([world.render(state, args.height, args.width, args.fit)[0] for state in states])
        return model.encode(torch.from_numpy(frames).to(model.device))

    goals = [goal for _, goal in pairs]
    goal_embeddings = see(goals)
    paths = [[start] for start, _ in pairs]
    simulators = [world.simulator(start) for start, _ in pairs]
    generator = torch.Generator(model.device).manual_seed(seed)
    past = goal_embeddings.new_zeros(len(pairs), 0, model.action_width)
    plans = past  # what has not been carried out yet
    steps_taken = 0
    while steps_taken < budget:
        going = [i for i, path in enumerate(paths) if not world.reached(path[-1], goals[i])]
        if not going:
            break
        frames_back = range(past.shape[1], -1, -1)
        context = torch.stack([see([paths[i][-1 - frameskip * back] for i in going]) for back in frames_back], 1)
        began = time.perf_counter()
        rest = plans[going] if args.keep_deadline and plans.shape[1] else None
        chosen = plan(model, context, past[going], goal_embeddings[going], trm, generator, rest)
        plans = past.new_zeros(len(pairs), *chosen.shape[1:])
        plans[going] = chosen
        blocks = plans[:, : args.replan_every]
        plans = plans[:, args.replan_every :]
        actions = blocks.reshape(len(pairs), -1, world.action_dim).cpu().numpy()
        if scores:
            scores.add("plan_seconds", torch.full((len(going),), (time.perf_counter() - began) / len(going)))
            unscaled = "add" if trm == "hybrid" else trm  # a lone plan has no z-score
            parts = model.cost(context, past[going], chosen[:, None], goal_embeddings[going], unscaled)
            for name, part in parts.items():
                scores.add(f"cost/{name}", part)
        for i in going:
            walk(world, simulators[i], paths[i], actions[i][: budget - steps_taken], goals[i])
        steps_taken += actions.shape[1]
        past = last_actions(torch.cat([past, blocks], 1), args)
    return paths
