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
from model import Linear, SwiGLUStack, zeroed
from optim import MuonAdamW, cosine, update_average
from sources.embodiments import usual_actions
from support import checkpoints, cpu, flags, policies, ranks, text, upgrade
from support.errors import InputError, require, run_main
from support.files import claim, load_pt, to_json, write_text
from support.flags import integer, real
from support.logger import progress, say
from support.policies import Policy, Question
from tools.rollouts import Judge, Outcome, Random, Recorded, Trial, film, usual_frames, verdict_of
from tools.scores import row_of, say_scores
from tools.starts import Start, add_model_flags, find_checkpoint, open_for_one_robot, results_folder, training_episodes
from train_ctrlworld import WorldModel

FORMAT = 2
STARTS = 4096  # frames that imagined episodes begin from
JUDGED = 8000  # frames that --success is asked about
FILMED = 4  # episodes


class Network(nn.Module):
    """From what is seen and the instruction, `outputs` numbers."""

    def __init__(self, inputs: int, text_width: int, width: int, outputs: int) -> None:
        super().__init__()
        self.latent_embed = Linear(inputs, width)
        words = nn.EmbeddingBag(text.BUCKETS, width, mode="sum", padding_idx=0)
        self.text_embed = Linear(text_width, width) if text_width else words
        nn.init.zeros_(self.text_embed.weight)
        self.blocks = SwiGLUStack(width, 3)
        self.head = zeroed(Linear(width, outputs))

    def forward(self, seen: Tensor, instruction: Tensor) -> Tensor:
        """`seen` is (..., B, inputs), and `instruction` is `text_embed` of each episode's text, (B, width)."""
        return self.head(self.blocks(self.latent_embed(seen) + instruction))


def features(previous: Tensor, current: Tensor, state: Tensor, reads: str) -> Tensor:
    """The last two frames' latents, or the state that the model has read off all the frames so far."""
    if reads == "state":
        return state
    return torch.cat([current.flatten(1), (current - previous).flatten(1)], 1)


def choose(outputs: Tensor, is_discrete: bool, noise: float) -> Tensor:
    """The actor's outputs → an action as the model takes it: in [−1, 1], or one-hot."""
    if is_discrete:
        return F.gumbel_softmax(outputs, hard=True)
    return (outputs + noise * torch.randn_like(outputs)).tanh()


class AgentPolicy(Policy):
    """The actor, which sees frames through the model's codec. It holds one action for each frame."""

    def __init__(self, saved: dict[str, Any], model: WorldModel) -> None:
        self.model = model
        self.name = saved["embodiment"]
        self.embodiment = model.embodiments[self.name]
        self.reads = saved["args"]["reads"]
        self.actor = Network(*saved["sizes"]).to(model.device)
        checkpoints.load_weights(self.actor, saved["actor"], "the agent")
        model.conditions([""], self.name)

    @classmethod
    def load(cls, path: Path, model: WorldModel | None = None, run: str | None = None) -> "AgentPolicy":
        """It sees through `model`, or that of `run`, or else the one that it was trained in."""
        saved = read_agent(path)
        if not (model or run):
            around = (path if path.is_dir() else path.parent).absolute().parent  # its run, if both have moved
            run = saved["args"]["run"] if Path(saved["args"]["run"] or "").is_file() else str(around)
        model = model or WorldModel.load(find_checkpoint(run))
        require_fit(saved, model, path)
        return cls(saved, model)

    def reset(self, count: int) -> None:
        self.batch: data.Batch = {}
        self.past: Tensor | None = None

    def look(self, questions: list[Question]) -> Tensor:
        """The actor's inputs. Of a question it reads only the frames, and what was done since the last."""
        past = self.model.perceive(np.stack([question.frames for question in questions]), self.batch)
        if self.past is None:
            self.past = past
            self.state = self.model.state_of(past, None, self.batch)
        elif self.reads == "state":
            taken = [own if each.taken is None else each.taken for each, own in zip(questions, self.answers)]
            self.state = self.model.follow(self.past, self.state, past[:, -1:], np.array(taken), self.batch)
        seen = features(self.past[:, -1], past[:, -1], self.state, self.reads)
        self.past = past
        return seen

    @torch.no_grad()
    def act(self, questions: list[Question]) -> list[Any]:
        self.batch = self.batch or self.model.conditions([question.instruction for question in questions])
        outputs = self.actor(self.look(questions), self.actor.text_embed(self.batch["text"])).cpu().numpy()
        if "choices" in self.embodiment:
            actions = np.array(self.embodiment["choices"], np.float32)[outputs.argmax(1)]
        else:
            low, high = usual_actions(self.embodiment)
            actions = low + (np.tanh(outputs) + 1) / 2 * (high - low)
        self.answers: list[Any] = list(actions[:, None].repeat(self.model.actions_per_latent, 1))
        return self.answers


class StatePolicy(AgentPolicy):
    """The same actor in the state's own dynamics, where there are no frames to read it off."""

    def look(self, questions: list[Question]) -> Tensor:
        return self.model.scaled_state(np.array([question.state for question in questions]), len(questions))


def read_agent(path: Path) -> dict[str, Any]:
    saved = load_pt(path / "agent.pt" if path.is_dir() else path, verify=True)
    require(isinstance(saved, dict) and saved.get("kind") == "agent", f"{path} is not from `run.sh agent`")
    require(saved["format"] <= FORMAT, f"{path} is from a later flatworld")
    return upgrade.agent(saved)


def require_fit(saved: dict[str, Any], model: WorldModel, path: Path) -> None:
    name = saved["embodiment"]
    fits = name in model.embodiments and saved["sees"] == view_of(model, name, saved["args"]["reads"])
    require(fits, f"{path} was trained in a model with another codec, robot or statistics")


def view_of(model: WorldModel, embodiment: str, reads: str) -> str:
    """What gives an agent's inputs and outputs their meaning."""
    own: Any = model.embodiments[embodiment]
    low, high = own.get("usual", [own["low"], own["high"]])
    inputs = own.get("state") if reads == "state" else model.latent_identity
    return to_json([inputs, embodiment, low, high, own.get("choices")])


# ---------------------------------------------------------------------------------------------------------- training


@torch.no_grad()
def draw_starts(model: WorldModel, episodes: list[Start]) -> data.Batch:
    """From episodes of latents: one in eight is a first frame, and the others come with their past and their state."""
    rng = np.random.default_rng(0)
    lengths = np.array([start.window.end - 1 for start in episodes])
    chosen = [(episodes[place], 0) for place in rng.integers(len(episodes), size=STARTS // 8)]
    for place in rng.choice(len(episodes), STARTS - len(chosen), p=lengths / lengths.sum()):
        chosen.append((episodes[place], rng.integers(lengths[place])))
    batch = model.conditions([start.instruction for start, _ in chosen])
    frames = []
    for back in reversed(range(max(2, model.history))):
        frames.append(model.standardised(np.stack([start.frames(max(0, row - back)) for start, row in chosen]), batch))
    past = torch.stack(frames[-model.history :], 1)
    known = np.full((len(chosen), model.state_dim), np.nan)
    for place, (start, row) in enumerate(chosen):
        if row and start.window.fact("state_dim") == model.state_dim:
            known[place] = start.window.cache.state(start.window.episode)[row]
    state = model.state_of(past, np.where(np.isfinite(known), known, np.nan), batch)
    poses = np.stack([start.window.cache.actions(start.window.episode)[row, -1] for start, row in chosen])
    return batch | model.recall(past[:, -1], poses) | {"past": past, "previous": frames[-2], "state": state}


def learn_judge(model: WorldModel, episodes: list[Start], judge: Judge) -> None:
    """A user's function has no gradient, so the model learns what it says of the training frames."""
    every = sum(start.window.end for start in episodes) // JUDGED + 1
    parts = []
    for start in episodes:
        rows = range(start.window.end - 1, -1, -every)
        states = start.window.cache.state(start.window.episode)
        outcomes = [Outcome(start.frames(row), states[row] if model.state_dim else None) for row in rows]
        labels = [verdict_of(judge, outcome, start.instruction) for outcome in outcomes]
        batch = model.conditions([start.instruction] * len(rows))
        with torch.no_grad():
            past = model.perceive(np.stack([outcome.frames for outcome in outcomes]), batch)
        parts.append(batch | {"latents": past[:, -1], "labels": past.new_tensor(labels)})
    failures = sum(bool(part["labels"].max() <= 0.5) for part in parts)
    require(failures < len(parts), "--success finds none in the training episodes, so there is nothing to learn from")
    batch = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    model.learn_success(batch.pop("latents"), batch.pop("labels"), batch, {episodes[0].embodiment: failures})


def reward_in(outcomes: data.Batch, model: WorldModel, args: Namespace) -> Tensor:
    """The data's reward, or the chance of success. Its logarithm has a slope even where the chance is nil."""
    if args.objective == "reward":
        return outcomes["reward"]
    return outcomes["success"].sigmoid() + args.shaping * F.logsigmoid(outcomes["success"])


def in_units(reward: float, model: WorldModel, args: Namespace) -> float:
    """A reward of the data's, in the units of `reward_in`."""
    mean, deviation = model.embodiments[args.embodiment]["reward"] if args.objective == "reward" else (reward, 1)
    return (reward - mean) / deviation


def lambda_returns(steps: data.Batch, values: Tensor, model: WorldModel, args: Namespace) -> Tensor:
    """All are (T, B), for the frame that each step led to. A return is a weighted mean of rewards.

    After an "end" nothing is earned. If a step "leaves" known ground, it and all that follow earn the worst reward.
    """
    rewards = steps["reward"]
    worst = rewards.detach().amin(0).clamp_max(in_units(model.worst_reward, model, args))
    afterwards = rewards.detach() if args.objective == "success" else torch.full_like(rewards, in_units(0, model, args))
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


def train(model: WorldModel, starts: data.Batch, actor: Network, critic: Network, args: Namespace) -> None:
    slow_critic = copy.deepcopy(critic).requires_grad_(False)
    optimizers = [MuonAdamW(network, args, ("embed", "head")) for network in (actor, critic)]
    is_discrete = bool(model.action_choices)
    episodes = {name: value[: args.batch_size] for name, value in starts.items()}
    # In the state's own dynamics, known ground is this box. Outside it, frames are also read less well.
    least, most = starts["state"].quantile(starts["state"].new_tensor([0.02, 0.98]), 0)
    margin = ((most - least) / 2).clamp_min(1)
    is_over = torch.ones(args.batch_size, dtype=torch.bool, device=model.device)
    for step in progress(range(args.max_steps), desc="agent"):
        # Episodes start anew when they are over, and at random, so that they last at most --frames on average.
        drawn = torch.randint(len(starts["past"]), (args.batch_size,), device=model.device)
        goes_on = ~is_over & (torch.rand(args.batch_size, device=model.device) > args.horizon / args.frames)
        for name, value in starts.items():
            mask = goes_on.view(-1, *[1] * (value.ndim - 1))
            episodes[name] = torch.where(mask, episodes[name].detach(), value[drawn]) if step else value[drawn]

        # Imagine
        instruction = actor.text_embed(episodes["text"])
        seen = [features(episodes["previous"], episodes["past"][:, -1], episodes["state"], args.reads)]
        outputs = []
        columns: dict[str, list[Tensor]] = {"reward": [], "end": [], "leaves": []}
        for _ in range(args.horizon):
            blurred = seen[-1].detach() + args.latent_noise * torch.randn_like(seen[-1])  # true frames are not as clean
            outputs.append(actor(blurred, instruction))
            held = (-1, model.actions_per_latent, -1)
            wish = outputs[-1][:, None]
            wish.register_hook(without_outliers)
            actions = choose(wish, is_discrete, args.action_noise).expand(held)
            previous = episodes["previous"] = episodes["past"][:, -1]
            if args.reads == "state":
                outcomes = model.dream_blind(episodes["state"], actions, episodes)
            else:
                episodes["past"], outcomes = model.dream(episodes["past"], episodes["state"], actions, episodes)
            episodes["state"] = outcomes["state"]
            seen.append(features(previous, episodes["past"][:, -1], episodes["state"], args.reads))
            reward = reward_in(outcomes, model, args)
            leaves = torch.zeros_like(reward)
            if args.novelty_limit and args.reads == "state":  # by degrees, so that its gradient leads back
                beyond = torch.maximum(least - episodes["state"], episodes["state"] - most) / margin
                leaves = (beyond.amax(1) / args.novelty_limit).clamp(0, 1).square()
            elif args.novelty_limit:
                meant = actions if is_discrete else wish.tanh().expand(held)  # the noise is not its fault
                novelty = model.novelty_of(previous, episodes["past"][:, -1], meant, episodes)
                leaves = (novelty > args.novelty_limit).float()
            columns["reward"].append(reward)
            columns["end"].append(outcomes["end"].sigmoid() if "end" in model.predicts else torch.zeros_like(reward))
            columns["leaves"].append(leaves)
        steps = {name: torch.stack(column) for name, column in columns.items()}
        lasts = (1 - steps["end"].detach()).cumprod(0)  # the chance that an episode is still on, after each step
        is_over = (steps["leaves"] == 1).any(0) | (torch.rand_like(lasts[-1]) > lasts[-1])

        # The actor climbs the returns, and the critic learns them.
        path = torch.stack(seen)
        values = slow_critic(path[1:], slow_critic.text_embed(episodes["text"]))[..., 0]
        returns = lambda_returns(steps, values, model, args)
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
    parser.add_argument("--reads", choices=["latents", "state"], help="state is the model's own reading of the frames")
    parser.add_argument("--objective", choices=["reward", "success"], help="by default reward, if the data have it")
    parser.add_argument("--success", help="FILE.py:FUNCTION that judges each frame, in place of the model")
    parser.add_argument("--novelty_limit", type=real(), default=1.0, help="past it, all earns the worst; 0 has none")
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
    group.add_argument("--latent_noise", type=real(), default=0.05, help="on what the actor sees")
    group.add_argument("--saturation", type=real(), default=1e-3, help="penalty on large outputs, where tanh is flat")
    parser.set_defaults(optimizer="muon", weight_decay=0.01, warmup_steps=20, min_lr=None, min_lr_ratio=0.05)
    return parser.parse_args()


def learn(
    model: WorldModel, checkpoint: Path, held_out: list[Start], judge: Judge | None, args: Namespace, folder: Path
) -> None:
    """Train an agent, and write it into `folder`."""
    episodes = training_episodes(checkpoint, held_out, args.train_episodes, model.codec)
    if judge:
        ranks.seed(model.device, args.seed)
        learn_judge(model, training_episodes(checkpoint, held_out, args.train_episodes), judge)
    elif args.objective in model.embodiments[args.embodiment]:
        labels = [getattr(start.window.cache, args.objective)(start.window.episode) for start in episodes]
        episodes = [start for start, own in zip(episodes, labels) if np.isfinite(own).any()]
        require(episodes, f"no training episode has a {args.objective}")
    starts = draw_starts(model, episodes)
    inputs = features(starts["previous"], starts["previous"], starts["state"], args.reads).shape[1]
    text_width = starts["text"].shape[1] if starts["text"].is_floating_point() else 0
    sizes = [inputs, text_width, args.width, len(model.action_choices or []) or model.action_dim]
    ranks.seed(model.device, args.seed)
    networks = {
        "actor": Network(*sizes).to(model.device),
        "critic": Network(inputs, text_width, args.width, 1).to(model.device),
    }
    before = read_agent(Path(args.init)) if args.init else {}
    for name in networks.keys() & before.keys():
        checkpoints.load_weights(networks[name], before[name], args.init)
    saved = {"kind": "agent", "format": FORMAT, "sizes": sizes, "args": vars(args), "embodiment": args.embodiment}
    saved["sees"] = view_of(model, args.embodiment, args.reads)
    saved |= {name: network.state_dict() for name, network in networks.items()}  # training changes these in place
    save(folder / ".agent.pt", saved)  # a disk that is full says so now, and this keeps room
    cpu.keep_freed_memory()
    began = time.monotonic()
    train(model, starts, networks["actor"], networks["critic"], args)
    saved["train_seconds"] = time.monotonic() - began
    (folder / ".agent.pt").unlink()
    save(folder / "agent.pt", saved, rescue=True)
    say(f"trained for {saved['train_seconds']:.0f} s; `run.sh policy agent:{folder}` runs it again")


def main() -> None:
    args = parse_args()
    judge = policies.with_options(policies.named_in_file(args.success), "--success") if args.success else None
    checkpoint, model, held_out = open_for_one_robot(args, args.episodes)
    embodiment = args.embodiment = held_out[0].embodiment
    objectives = ["success"] if judge else [name for name in ("reward", "success") if name in model.predicts]
    remedy = "use `bash run.sh label`, or give --success FILE.py:FUNCTION"
    require(objectives, f"{checkpoint} predicts no reward or success to learn from: {remedy}")
    args.objective = args.objective or objectives[0]
    require(args.objective in objectives, f"--objective {args.objective}: this model predicts only {objectives[0]}")
    before = read_agent(Path(args.init)) if args.init else None
    args.reads = args.reads or (before["args"]["reads"] if before else "latents")
    if args.reads == "state" and not model.state_dim:
        say("the data have no state, so the agent reads the latents")
        args.reads = "latents"
    if args.reads == "state":
        require(model.args.state_dynamics, "--reads state needs a model that was trained with --state_dynamics")
        require(
            args.objective in model.embodiments[embodiment] and not judge,
            "--reads state needs the data's own reward or success",
        )
    if before:
        require_fit(before, model, args.init)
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
        learn(model, checkpoint, held_out, judge, args, folder)
    saved = read_agent(folder)

    is_blind = args.reads == "state"
    limit = 0 if is_blind else args.novelty_limit
    trial = Trial(model, held_out, args.frames, seed=args.seed, judge=judge, novelty_limit=limit, is_blind=is_blind)
    trial.true_until_end = true_until_end
    agent = AgentPolicy(saved, model)
    rows = []
    for name, policy in {
        "agent": agent,
        "random": Random(model, embodiment, args.seed),
        "recorded": Recorded(),
    }.items():
        dreamer = StatePolicy(saved, model) if policy is agent and is_blind else policy
        imagined = trial.run(dreamer, in_true_world=False, is_watched=policy is agent or bool(judge), filmed=FILMED)
        true = trial.run(policy, in_true_world=True, filmed=FILMED) if trial.has_true_world else []
        rows.append(row_of(name, trial, imagined, true))
        for index, rollout in enumerate(imagined[:FILMED] if policy is agent and not is_blind else []):
            film(folder / f"agent_{index}.mp4", [*true[index : index + 1], rollout], cache.source.fps / cache.stride)
    scores = {"train_seconds": saved.get("train_seconds"), "policies": rows, "frames": args.frames}
    scores |= {"starts": [start.name for start in held_out], "chosen_on_held_out": model.chosen_on_held_out}
    write_text(folder / "scores.json", to_json(scores, indent=2))
    lock.release()
    say_scores(scores)


if __name__ == "__main__":
    run_main(main)
