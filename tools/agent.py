"""Train a policy inside a frozen world model, and then try it in the true world, from pixels.

bash run.sh agent [RUN]

It is Dreamer's actor and critic (Hafner et al., arXiv 1912.01603): the actor climbs the gradient of λ-returns, through
the model. As in SHAC (Xu et al., arXiv 2204.07137), each short rollout goes on where the last one ended.
"""

import copy
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
from optim import MuonAdamW, cosine, update_average
from parts.ctrlworld import success
from parts.ctrlworld.trained import Robot, replaced
from parts.robots.embodiments import LARGEST_REWARD
from parts.trials.actor import FORMAT, AgentPolicy, Network, features, read_agent, require_fit, view_of
from parts.trials.rollouts import Judge, Outcome, Random, Recorded, Trial, film, usual_frames, verdict_of
from parts.trials.scores import row_of, say_scores
from parts.trials.starts import (
    Start,
    add_model_flags,
    open_for_one_robot,
    results_folder,
    training_episodes,
)
from support import checkpoints, flags, policies, ranks
from support.errors import InputError, require, run_main
from support.flags import integer, real
from support.logger import progress, say
from support.storage.files import claim, to_json, write_text

STARTS = 16_384  # frames that imagined episodes begin from
VISITED = 512  # of the starts, which an update measures novelty against
NEIGHBOUR = 5  # novelty is the distance to the k-th nearest of those
JUDGED = 8000  # frames that --success is asked about
FILMED = 4  # episodes


class Units(NamedTuple):
    change: float  # of the latents, from one frame to the next
    reward: float


def choose(outputs: Tensor, is_discrete: bool, args: Namespace) -> Tensor:
    """The actor's outputs (B, 1, A) → an action as the model takes it: in [−1, 1], or one-hot."""
    if args.explore:  # so that it learns to keep a margin for what the model gets wrong
        is_random = torch.rand_like(outputs[..., :1]) < args.explore
        outputs = torch.where(is_random, torch.randn_like(outputs), outputs)
    if is_discrete:
        return F.gumbel_softmax(outputs, hard=True)
    return (outputs + args.action_noise * torch.randn_like(outputs)).tanh()


@torch.no_grad()
def draw_starts(robot: Robot, episodes: list[Start], frames: int) -> data.Batch:
    """From episodes of latents: one in eight is a first frame, and the others come with their past."""
    rng = np.random.default_rng(0)
    lengths = np.array([start.window.end - 1 for start in episodes])
    chosen = [(episodes[place], 0) for place in rng.integers(len(episodes), size=STARTS // 8)]
    for place in rng.choice(len(episodes), STARTS - len(chosen), p=lengths / lengths.sum()):
        chosen.append((episodes[place], rng.integers(lengths[place])))
    args = robot.trained.args
    backs = np.arange(max(frames - 1, args.num_history * args.history_gap), -1, -1)
    pasts = [(start.window, np.maximum(0, row - backs)) for start, row in chosen]
    latents = robot.standardised(np.stack([window.cache.frames(window.episode)[rows] for window, rows in pasts]))
    states = torch.stack([robot.recorded_states(window, rows) for window, rows in pasts])
    poses = np.stack([window.cache.actions(window.episode)[rows[-1], -1] for window, rows in pasts])
    starts = robot.start(latents, states, [start.instruction for start, _ in chosen], poses)
    has_acted = latents.new_tensor([row > 0 for _, row in chosen])
    return starts | {"recent": latents[:, -frames:], "acted": has_acted[:, None] * starts["actions"][:, -1, 0]}


def learn_judge(robot: Robot, episodes: list[Start], judge: Judge) -> None:
    """A user's function has no gradient, so the model learns what it says of the training frames."""
    every = sum(start.window.end for start in episodes) // JUDGED + 1
    parts = []
    for start in episodes:
        rows = range(start.window.end - 1, -1, -every)
        states = start.window.cache.state(start.window.episode)
        outcomes = [Outcome(start.frames(row), states[row] if robot.state_dim else None) for row in rows]
        labels = [verdict_of(judge, outcome, start.instruction) for outcome in outcomes]
        with torch.no_grad():
            latents = robot.standardised(robot.encode(np.stack([outcome.frames for outcome in outcomes])))[:, 0]
        batch = robot.conditions([start.instruction] * len(rows))
        batch |= {"latents": latents, "state": robot.recorded_states(start.window, list(rows))}
        parts.append(batch | {"success": latents.new_tensor(labels)})
    batch = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    require(batch["success"].max() > 0.5, "--success finds none in the training episodes: there is nothing to learn")
    trained = robot.trained
    trained.labels = success.Labels(success.fit(trained.args, trained.shape, batch), [robot.name])


def largest_reward(episodes: list[Start]) -> float:
    """In size. Rewards count in this unit, so that the critic's targets keep their scale as a dataset grows."""
    rewards = np.concatenate([start.window.cache.reward(start.window.episode) for start in episodes])
    return float(np.abs(rewards[np.abs(rewards) < LARGEST_REWARD]).max(initial=0)) or 1.0


def reward_in(outcomes: data.Batch, robot: Robot, unit: float, args: Namespace) -> Tensor:
    """The data's reward, or the chance of success. Its logarithm has a slope even where the chance is nil."""
    if args.objective == "reward":
        mean, deviation = robot.embodiment["reward"]
        return ((outcomes["reward"] * deviation + mean) / unit).clamp_max(1)
    return outcomes["success"].sigmoid() + args.shaping * F.logsigmoid(outcomes["success"])


def novelty(seen: Tensor, visited: Tensor) -> Tensor:
    """How far features (..., F) are from those in the data, as in APT (Liu and Abbeel, arXiv 2103.04551)."""
    nearest = torch.cdist(seen.detach(), visited).topk(NEIGHBOUR, largest=False).indices
    return (seen[..., None, :] - visited[nearest]).norm(dim=-1).mean(-1)


def lambda_returns(rewards: Tensor, ends: Tensor, values: Tensor, args: Namespace) -> Tensor:
    """All are (T, B), for the frame that each step led to. A return is a weighted mean of rewards.

    After an end no reward is earned, and a success stays one.
    """
    afterwards = rewards.detach() if args.objective == "success" else torch.zeros_like(rewards)
    returns = [values[-1]]
    for step in reversed(range(len(rewards))):
        later = torch.lerp(values[step], returns[-1], args.return_lambda)
        later = torch.lerp(later, afterwards[step], ends[step])
        returns.append(torch.lerp(rewards[step], later, args.discount))
    return torch.stack(returns[:0:-1])


def without_outliers(gradient: Tensor) -> Tensor:
    """A glancing contact gives one episode a gradient that would drown the others, so each is cut to 3 medians."""
    norms = gradient.norm(dim=(1, 2), keepdim=True)
    return gradient * (3 * norms.median() / norms.clamp_min(1e-20)).clamp_max(1)


def train(robot: Robot, starts: data.Batch, actor: Network, critic: Network, units: Units, args: Namespace) -> None:
    slow_critic = copy.deepcopy(critic).requires_grad_(False)
    optimizers = [MuonAdamW(network, args, ("embed", "head")) for network in (actor, critic)]
    device = robot.trained.device
    robot.trained.denoiser.requires_grad_(False)
    is_discrete = "choices" in robot.embodiment
    episodes: data.Batch = {}
    recorded = features(starts["recent"], starts["acted"], units.change)
    rare = novelty(recorded[-VISITED:], recorded[-2 * VISITED : -VISITED]).quantile(0.99).clamp_min(1)
    is_over = torch.ones(args.batch_size, dtype=torch.bool, device=device)
    for step in progress(range(args.max_steps), desc="agent"):
        # Episodes start anew when they are over, and at random, so that they last at most --lifetime on average.
        drawn = torch.randint(len(starts["frame"]), (args.batch_size,), device=device)
        goes_on = ~is_over & (torch.rand(args.batch_size, device=device) > args.horizon / args.lifetime)
        fresh = {name: value[drawn] for name, value in starts.items()}
        episodes = replaced(episodes, fresh, ~goes_on) if step else fresh

        # Imagine
        instruction = actor.text_embed(episodes["text"])
        seen = [features(episodes["recent"], episodes["acted"], units.change)]
        outputs = []
        steps = []
        began = episodes
        for ahead in range(1, args.horizon + 1):
            blurred = seen[-1].detach() + args.latent_noise * torch.randn_like(seen[-1])  # true frames are not as clean
            outputs.append(actor(blurred, instruction))
            held = (-1, robot.actions_per_latent, -1)
            wish = outputs[-1][:, None]
            wish.register_hook(without_outliers)
            actions = robot.widened(choose(wish, is_discrete, args).expand(held))
            is_last = ahead == args.horizon  # episodes may start anew after it, so no chunk stays unfinished
            frame, state, episodes = robot.imagine(episodes, actions, ends_chunk=is_last)
            episodes["recent"] = torch.cat([episodes["recent"][:, 1:], frame], 1)
            episodes["acted"] = actions[:, 0, 0]
            seen.append(features(episodes["recent"], episodes["acted"], units.change))
            steps.append((frame, state, actions))
        frames, states, actions = (torch.cat(column, 1) for column in zip(*steps))
        outcomes = {name: own.transpose(0, 1) for name, own in robot.outcomes(began, frames, states, actions).items()}
        episodes |= {"frame": frame, "state": outcomes["state"][-1].nan_to_num()}
        path = torch.stack(seen)
        rewards = reward_in(outcomes, robot, units.reward, args)
        if args.curiosity:  # it levels off, since far from the data the model is wrong
            visited = recorded[torch.randint(len(recorded), (VISITED,), device=device)]
            rewards = rewards + args.curiosity * (novelty(path[1:], visited) / rare).tanh()
        ends = outcomes["end"].sigmoid() if "end" in robot.predicts else torch.zeros_like(rewards)
        lasts = (1 - ends.detach()).cumprod(0)  # the chance that an episode is still on, after each step
        is_over = torch.rand_like(lasts[-1]) > lasts[-1]

        # The actor climbs the returns, and the critic learns them.
        values = slow_critic(path[1:], slow_critic.text_embed(episodes["text"]))[..., 0]
        returns = lambda_returns(rewards, ends, values, args)
        weights = F.pad(lasts[:-1], (0, 0, 1, 0), value=1)
        actor_loss = args.saturation * torch.stack(outputs).square().mean() - (weights * returns).mean()
        guesses = critic(path[:-1].detach(), critic.text_embed(episodes["text"]))[..., 0]
        critic_loss = (weights * (guesses - returns.detach()).square()).mean()
        (actor_loss + critic_loss).backward()
        for network, optimizer in zip((actor, critic), optimizers):
            optimizer.set_lr(cosine(step, args))
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        update_average(slow_critic, critic, args.critic_ema, step)
    require(all(weight.isfinite().all() for weight in actor.parameters()), "the agent diverged: lower --lr")


def save(file: Path, value: Any, rescue: bool = False) -> None:
    """With `rescue`, what the disk has no room for goes to the system's temporary folder."""
    try:
        checkpoints.write(file, value)
    except OSError as error:
        remedy = "Free some space, or give another --out."
        if rescue:
            elsewhere = Path(tempfile.mkdtemp(prefix="flatworld-"), file.name)
            save(elsewhere, value)
            remedy = f"The agent is in {elsewhere}: move it to a safe place."
        raise InputError(f"cannot write in {file.parent}: {error.strerror}. {remedy}") from error


def parse_args() -> Namespace:
    parser = flags.ArgumentParser(__doc__, "run.sh agent")
    add_model_flags(parser)
    parser.add_argument("--out", type=flags.path, help="a new folder; by default agent-SEED/ in the run")
    parser.add_argument("--embodiment", help="which robot, if the model has several; by default its first")
    parser.add_argument("--seed", type=integer(), default=0, help="seeds the weights and all sampling")
    parser.add_argument("--init", type=flags.path, help="an earlier agent's folder, to go on from")
    parser.add_argument("--objective", choices=["reward", "success"], help="by default reward, if the data have it")
    parser.add_argument("--success", help="FILE.py:FUNCTION that judges each frame, in place of the model")
    parser.add_argument("--frames", type=integer(1), help="frames in an episode; by default the longest recorded one's")
    parser.add_argument("--episodes", type=integer(1), default=150, help="held-out initial states to score it from")
    parser.add_argument("--train_episodes", type=integer(1), default=400, help="episodes to take initial states from")

    group = parser.add_argument_group("learning")
    group.add_argument("--max_steps", type=integer(), default=2000, help="optimizer steps")
    group.add_argument("--batch_size", type=integer(1), default=128, help="episodes at once")
    group.add_argument("--horizon", type=integer(1), default=6, help="frames that an update's gradient flows through")
    group.add_argument("--width", type=integer(1), default=128, help="hidden width of the actor and the critic")
    group.add_argument("--lr", type=real(), default=8e-3, help="peak learning rate")
    group.add_argument("--discount", type=real(0, 0.999), default=0.95, help="discount for each frame")
    group.add_argument("--return_lambda", type=real(0, 1), default=0.8, help="0 trusts the critic, and 1 the rollout")
    group.add_argument("--critic_ema", type=real(0, 1), default=0.8, help="decay of the critic that gives the values")
    group.add_argument("--shaping", type=real(), default=0.05, help="weight of the logarithm of the chance of success")
    group.add_argument("--action_noise", type=real(), default=0.4, help="exploration noise, before the tanh")
    group.add_argument("--explore", type=real(0, 1), default=0.0, help="share of imagined actions that are random")
    group.add_argument("--latent_noise", type=real(), default=0.25, help="noise on the latents that the actor sees")
    group.add_argument("--velocities", action="store_true", help="the actor sees three frames and its last action")
    group.add_argument("--curiosity", type=real(), default=0.0, help="reward for a state that is rare in the data")
    group.add_argument("--lifetime", type=integer(1), help="mean frames of an imagined episode; by default --frames")
    group.add_argument("--saturation", type=real(), default=1e-3, help="penalty on large outputs, where tanh is flat")
    parser.set_defaults(optimizer="muon", weight_decay=0.01, warmup_steps=20, min_lr=None, min_lr_ratio=0.05)
    return parser.parse_args()


def learn(
    robot: Robot, checkpoint: Path, held_out: list[Start], judge: Judge | None, args: Namespace, folder: Path
) -> None:
    """Train an agent, and write it into `folder`."""
    device = robot.trained.device
    episodes = training_episodes(checkpoint, held_out, args.train_episodes, robot.trained.codec)
    if judge:
        ranks.seed(device, args.seed)
        learn_judge(robot, training_episodes(checkpoint, held_out, args.train_episodes), judge)
    elif args.objective in robot.embodiment:
        labels = [getattr(start.window.cache, args.objective)(start.window.episode) for start in episodes]
        episodes = [start for start, own in zip(episodes, labels) if np.isfinite(own).any()]
        require(episodes, f"no training episode has a {args.objective}")
    before = read_agent(Path(args.init)) if args.init else {}
    frames = before.get("frames", 3 if args.velocities else 2)
    starts = draw_starts(robot, episodes, frames)
    usual_change = starts["recent"].diff(dim=1).std().item() + 1e-6
    change_scale = before.get("change_scale", usual_change if args.velocities else 1.0)
    inputs = features(starts["recent"], starts["acted"], change_scale).shape[1]
    text_width = starts["text"].shape[1] if starts["text"].is_floating_point() else 0
    sizes = [inputs, text_width, args.width, len(robot.embodiment.get("choices", [])) or robot.action_dim]
    ranks.seed(device, args.seed)
    networks = {
        "actor": Network(*sizes).to(device),
        "critic": Network(inputs, text_width, args.width, 1).to(device),
    }
    for name in networks.keys() & before.keys():
        checkpoints.load_weights(networks[name], before[name], args.init)
    saved = {"kind": "agent", "format": FORMAT, "sizes": sizes, "args": vars(args), "embodiment": args.embodiment}
    saved |= {"sees": view_of(robot), "frames": frames, "change_scale": change_scale}
    saved |= {name: network.state_dict() for name, network in networks.items()}  # training changes these in place
    save(folder / ".agent.pt", saved)  # a disk that is full says so now, and this keeps room
    began = time.monotonic()
    train(robot, starts, networks["actor"], networks["critic"], Units(change_scale, largest_reward(episodes)), args)
    saved["train_seconds"] = time.monotonic() - began
    (folder / ".agent.pt").unlink()
    save(folder / "agent.pt", saved, rescue=True)
    say(f"trained for {saved['train_seconds']:.0f} s; `run.sh policy agent:{folder}` runs it again")


def main() -> None:
    args = parse_args()
    judge = policies.with_options(policies.named_in_file(args.success), "--success") if args.success else None
    checkpoint, model, held_out = open_for_one_robot(args, args.episodes)
    embodiment = args.embodiment = model.robot.name
    objectives = ["success"] if judge else [name for name in ("reward", "success") if name in model.robot.predicts]
    remedy = "use `bash run.sh label`, or give --success FILE.py:FUNCTION"
    require(objectives, f"{checkpoint} predicts no reward or success to learn from: {remedy}")
    args.objective = args.objective or objectives[0]
    require(args.objective in objectives, f"--objective {args.objective}: this model predicts only {objectives[0]}")
    require(not model.trained.denoiser.redraws_current, "svd makes whole chunks in many steps, too slowly to learn in")
    before = read_agent(Path(args.init)) if args.init else None
    if before:
        require(not before.get("reads_state"), f"{args.init} reads the state. It can be run, but not trained further")
        require_fit(before, model.trained, args.init)
        require(
            before["embodiment"] == embodiment, f"{args.init} was trained for another robot: {before['embodiment']}"
        )
        require(before["frames"] == 3 or not args.velocities, f"{args.init} was trained without --velocities")
        args.width = before["sizes"][2]
    cache = held_out[0].window.cache
    true_until_end = not args.frames
    args.frames = args.frames or usual_frames(held_out)
    args.lifetime = args.lifetime or args.frames
    args.run = str(checkpoint.absolute())
    folder = Path(args.out or results_folder(checkpoint, f"agent-{args.seed}"))
    lock = claim(folder, "another agent is being trained in")
    if (folder / "agent.pt").exists():
        was_cut_off = not (folder / "scores.json").exists() and read_agent(folder)["args"] == vars(args)
        require(was_cut_off, f"{folder} holds an agent already: give another --out or --seed")
        say(f"{folder} holds this command's agent, which has still to be scored")
    else:
        learn(model.robot, checkpoint, held_out, judge, args, folder)
    saved = read_agent(folder)

    trial = Trial(model, held_out, args.frames, seed=args.seed, judge=judge)
    trial.true_until_end = true_until_end
    agent = AgentPolicy(saved, model.trained)
    rows = []
    for name, policy in {
        "agent": agent,
        "random": Random(model, embodiment, args.seed),
        "recorded": Recorded(),
    }.items():
        imagined = trial.run(policy, in_true_world=False, is_watched=policy is agent or bool(judge), filmed=FILMED)
        true = trial.run(policy, in_true_world=True, filmed=FILMED) if trial.has_true_world else []
        rows.append(row_of(name, trial, imagined, true))
        for index, rollout in enumerate(imagined[:FILMED] if policy is agent else []):
            film(folder / f"agent_{index}.mp4", [*true[index : index + 1], rollout], cache.source.fps / cache.stride)
    scores = {"train_seconds": saved.get("train_seconds"), "policies": rows, "frames": args.frames}
    scores |= {"starts": [start.name for start in held_out], "chosen_on_held_out": model.trained.chosen_on_held_out}
    write_text(folder / "scores.json", to_json(scores, indent=2))
    lock.release()
    say_scores(scores)
    say(f"its scores and videos are in {folder}")


if __name__ == "__main__":
    run_main(main)
