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
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
from optim import MuonAdamW, cosine, update_average
from parts.ctrlworld import success
from parts.ctrlworld.trained import Robot, replaced
from parts.trials.actor import FORMAT, AgentPolicy, Network, StatePolicy, features, read_agent, require_fit, view_of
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

STARTS = 4096  # frames that imagined episodes begin from
JUDGED = 8000  # frames that --success is asked about
FILMED = 4  # episodes


def choose(outputs: Tensor, is_discrete: bool, noise: float) -> Tensor:
    """The actor's outputs → an action as the model takes it: in [−1, 1], or one-hot."""
    if is_discrete:
        return F.gumbel_softmax(outputs, hard=True)
    return (outputs + noise * torch.randn_like(outputs)).tanh()


@torch.no_grad()
def draw_starts(robot: Robot, episodes: list[Start]) -> data.Batch:
    """From episodes of latents: one in eight is a first frame, and the others come with their past."""
    rng = np.random.default_rng(0)
    lengths = np.array([start.window.end - 1 for start in episodes])
    chosen = [(episodes[place], 0) for place in rng.integers(len(episodes), size=STARTS // 8)]
    for place in rng.choice(len(episodes), STARTS - len(chosen), p=lengths / lengths.sum()):
        chosen.append((episodes[place], rng.integers(lengths[place])))
    args = robot.trained.args
    backs = np.arange(max(1, args.num_history * args.history_gap), -1, -1)
    pasts = [(start, np.maximum(0, row - backs)) for start, row in chosen]
    latents = robot.standardised(np.array([[start.frames(row) for row in rows] for start, rows in pasts]))
    states = torch.stack([robot.recorded_states(start.window, rows) for start, rows in pasts])
    poses = np.stack([start.window.cache.actions(start.window.episode)[row, -1] for start, row in chosen])
    starts = robot.start(latents, states, [start.instruction for start, _ in chosen], poses)
    return starts | {"previous": latents[:, -2]}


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


def reward_in(outcomes: data.Batch, args: Namespace) -> Tensor:
    """The data's reward, or the chance of success. Its logarithm has a slope even where the chance is nil."""
    if args.objective == "reward":
        return outcomes["reward"]
    return outcomes["success"].sigmoid() + args.shaping * F.logsigmoid(outcomes["success"])


def in_units(reward: float, robot: Robot, args: Namespace) -> float:
    """A reward of the data's, in the units of `reward_in`."""
    mean, deviation = robot.embodiment["reward"] if args.objective == "reward" else (reward, 1)
    return (reward - mean) / deviation


def lambda_returns(steps: data.Batch, values: Tensor, robot: Robot, args: Namespace) -> Tensor:
    """All are (T, B), for the frame that each step led to. A return is a weighted mean of rewards.

    After an "end" nothing is earned. If a step "leaves" the data's states, it and all later ones earn the worst.
    """
    rewards = steps["reward"]
    worst = rewards.detach().amin(0).clamp_max(in_units(robot.worst_reward, robot, args))
    afterwards = rewards.detach() if args.objective == "success" else torch.full_like(rewards, in_units(0, robot, args))
    returns = [values[-1]]
    for step in reversed(range(len(rewards))):
        later = torch.lerp(values[step], returns[-1], args.return_lambda)
        later = torch.lerp(later, afterwards[step], steps["end"][step])
        returns.append(torch.lerp(torch.lerp(rewards[step], later, args.discount), worst, steps["leaves"][step]))
    return torch.stack(returns[:0:-1])


def without_outliers(gradient: Tensor) -> Tensor:
    """A glancing contact gives one episode a gradient that would drown the others, so each is cut to 3 medians."""
    norms = gradient.norm(dim=(1, 2), keepdim=True)
    return gradient * (3 * norms.median() / norms.clamp_min(1e-20)).clamp_max(1)


def train(robot: Robot, starts: data.Batch, actor: Network, critic: Network, args: Namespace) -> None:
    slow_critic = copy.deepcopy(critic).requires_grad_(False)
    optimizers = [MuonAdamW(network, args, ("embed", "head")) for network in (actor, critic)]
    device = robot.trained.device
    robot.trained.denoiser.requires_grad_(False)
    is_discrete = "choices" in robot.embodiment
    episodes: data.Batch = {}
    # For an actor that reads the state, this box is in distribution. Outside it, the state is estimated less well.
    least, most = starts["state"].quantile(starts["state"].new_tensor([0.02, 0.98]), 0)
    margin = ((most - least) / 2).clamp_min(1)
    is_over = torch.ones(args.batch_size, dtype=torch.bool, device=device)
    for step in progress(range(args.max_steps), desc="agent"):
        # Episodes start anew when they are over, and at random, so that they last at most --frames on average.
        drawn = torch.randint(len(starts["frame"]), (args.batch_size,), device=device)
        goes_on = ~is_over & (torch.rand(args.batch_size, device=device) > args.horizon / args.frames)
        fresh = {name: value[drawn] for name, value in starts.items()}
        episodes = replaced(episodes, fresh, ~goes_on) if step else fresh

        # Imagine
        instruction = actor.text_embed(episodes["text"])
        seen = [features(episodes["previous"], episodes["frame"], episodes["state"], args.reads)]
        outputs = []
        columns: dict[str, list[Tensor]] = {"reward": [], "end": [], "leaves": []}
        for ahead in range(1, args.horizon + 1):
            blurred = seen[-1].detach() + args.latent_noise * torch.randn_like(seen[-1])  # true frames are not as clean
            outputs.append(actor(blurred, instruction))
            held = (-1, robot.actions_per_latent, -1)
            wish = outputs[-1][:, None]
            wish.register_hook(without_outliers)
            actions = robot.widened(choose(wish, is_discrete, args.action_noise).expand(held))
            is_last = ahead == args.horizon  # episodes may start anew after it, so no chunk stays unfinished
            frames, predicted, episodes = robot.advance(episodes, actions, ends_chunk=is_last)
            outcomes = {name: value[:, 0] for name, value in predicted.items()}
            episodes["previous"] = frames[:, 0]
            seen.append(features(episodes["previous"], episodes["frame"], episodes["state"], args.reads))
            reward = reward_in(outcomes, args)
            leaves = torch.zeros_like(reward)
            if args.novelty_limit and args.reads == "state":  # by degrees, so that its gradient leads back
                beyond = torch.maximum(least - episodes["state"], episodes["state"] - most) / margin
                leaves = (beyond.amax(1) / args.novelty_limit).clamp(0, 1).square()
            columns["reward"].append(reward)
            columns["end"].append(outcomes["end"].sigmoid() if "end" in robot.predicts else torch.zeros_like(reward))
            columns["leaves"].append(leaves)
        steps = {name: torch.stack(column) for name, column in columns.items()}
        lasts = (1 - steps["end"].detach()).cumprod(0)  # the chance that an episode is still on, after each step
        is_over = (steps["leaves"] == 1).any(0) | (torch.rand_like(lasts[-1]) > lasts[-1])

        # The actor climbs the returns, and the critic learns them.
        path = torch.stack(seen)
        values = slow_critic(path[1:], slow_critic.text_embed(episodes["text"]))[..., 0]
        returns = lambda_returns(steps, values, robot, args)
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
    parser.add_argument("--embodiment", help="of a model that has several; by default its first")
    parser.add_argument("--seed", type=integer(), default=0, help="decides the weights and every draw")
    parser.add_argument("--init", type=flags.path, help="an earlier agent's folder, to go on from")
    parser.add_argument(
        "--reads", choices=["latents", "state"], help="outside the model, state is estimated from frames"
    )
    parser.add_argument("--objective", choices=["reward", "success"], help="by default reward, if the data have it")
    parser.add_argument("--success", help="FILE.py:FUNCTION that judges each frame, in place of the model")
    parser.add_argument("--novelty_limit", type=real(), default=1.0, help="for --reads state; 0 lets it leave the data")
    parser.add_argument("--frames", type=integer(1), help="in an episode; by default the longest recorded one's")
    parser.add_argument("--episodes", type=integer(1), default=150, help="held-out starts to score it from")
    parser.add_argument("--train_episodes", type=integer(1), default=400, help="whose frames it starts from")

    group = parser.add_argument_group("learning")
    group.add_argument("--max_steps", type=integer(), default=2000, help="updates")
    group.add_argument("--batch_size", type=integer(1), default=128, help="episodes at once")
    group.add_argument("--horizon", type=integer(1), default=6, help="frames that an update's gradient flows through")
    group.add_argument("--width", type=integer(1), default=128, help="of the actor and the critic")
    group.add_argument("--lr", type=real(), default=8e-3, help="peak learning rate")
    group.add_argument("--discount", type=real(0, 0.999), default=0.95, help="for each frame")
    group.add_argument("--return_lambda", type=real(0, 1), default=0.8, help="0 trusts the critic, and 1 the rollout")
    group.add_argument("--critic_ema", type=real(0, 1), default=0.8, help="decay of the critic that gives the values")
    group.add_argument("--shaping", type=real(), default=0.05, help="weight of the logarithm of the chance of success")
    group.add_argument("--action_noise", type=real(), default=0.4, help="for exploring, before the tanh")
    group.add_argument(
        "--latent_noise", type=real(), help="on what the actor sees; by default 0.25, or 0.05 on a state"
    )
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
    starts = draw_starts(robot, episodes)
    inputs = features(starts["previous"], starts["previous"], starts["state"], args.reads).shape[1]
    text_width = starts["text"].shape[1] if starts["text"].is_floating_point() else 0
    sizes = [inputs, text_width, args.width, len(robot.embodiment.get("choices", [])) or robot.action_dim]
    ranks.seed(device, args.seed)
    networks = {
        "actor": Network(*sizes).to(device),
        "critic": Network(inputs, text_width, args.width, 1).to(device),
    }
    before = read_agent(Path(args.init)) if args.init else {}
    for name in networks.keys() & before.keys():
        checkpoints.load_weights(networks[name], before[name], args.init)
    saved = {"kind": "agent", "format": FORMAT, "sizes": sizes, "args": vars(args), "embodiment": args.embodiment}
    saved["sees"] = view_of(robot, args.reads)
    saved |= {name: network.state_dict() for name, network in networks.items()}  # training changes these in place
    save(folder / ".agent.pt", saved)  # a disk that is full says so now, and this keeps room
    began = time.monotonic()
    train(robot, starts, networks["actor"], networks["critic"], args)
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
    args.reads = args.reads or (before["args"]["reads"] if before else "latents")
    if args.reads == "state" and not model.robot.state_dim:
        say("the model has no state, so the agent reads the latents")
        args.reads = "latents"
    if args.latent_noise is None:  # with little noise, an actor on latents does far worse in the true world
        args.latent_noise = 0.05 if args.reads == "state" else 0.25
    if model.trained.kalman and model.trained.kalman.dynamics:
        model.trained.kalman.is_blind = args.reads == "state"
    if before:
        require_fit(before, model.trained, args.init)
        is_alike = (before["embodiment"], before["args"]["reads"]) == (embodiment, args.reads)
        require(is_alike, f"{args.init} has --embodiment {before['embodiment']} and --reads {before['args']['reads']}")
        args.width = before["sizes"][2]
    cache = held_out[0].window.cache
    true_until_end = not args.frames
    args.frames = args.frames or usual_frames(held_out)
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

    reads_state = args.reads == "state"
    trial = Trial(model, held_out, args.frames, seed=args.seed, judge=judge)
    trial.true_until_end = true_until_end
    agent = AgentPolicy(saved, model.trained)
    rows = []
    for name, policy in {
        "agent": agent,
        "random": Random(model, embodiment, args.seed),
        "recorded": Recorded(),
    }.items():
        dreamer = StatePolicy(saved, model.trained) if policy is agent and reads_state else policy
        is_watched = (policy is agent and not reads_state) or bool(judge)
        imagined = trial.run(dreamer, in_true_world=False, is_watched=is_watched, filmed=FILMED)
        true = trial.run(policy, in_true_world=True, filmed=FILMED) if trial.has_true_world else []
        rows.append(row_of(name, trial, imagined, true))
        for index, rollout in enumerate(imagined[:FILMED] if policy is agent and not reads_state else []):
            film(folder / f"agent_{index}.mp4", [*true[index : index + 1], rollout], cache.source.fps / cache.stride)
    scores = {"train_seconds": saved.get("train_seconds"), "policies": rows, "frames": args.frames}
    scores |= {"starts": [start.name for start in held_out], "chosen_on_held_out": model.trained.chosen_on_held_out}
    write_text(folder / "scores.json", to_json(scores, indent=2))
    lock.release()
    say_scores(scores)
    say(f"its scores and videos are in {folder}")


if __name__ == "__main__":
    run_main(main)
