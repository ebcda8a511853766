"""Train a policy inside a frozen world model, and then try it in the true world, from pixels.

bash run.sh agent [RUN]

It is Dreamer's actor and critic (Hafner et al., arXiv 1912.01603): the actor climbs the gradient of λ-returns, through
the model. As in SHAC (Xu et al., arXiv 2204.07137), each short rollout goes on where the last one ended.
"""

import copy
import math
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
from model import Linear, SwiGLU, zeroed
from optim import MuonAdamW, cosine, update_average
from sources.embodiments import usual_actions
from support import checkpoints, cpu, flags, policies, ranks, text
from support.errors import InputError, require, run_main
from support.files import claim, load_pt, to_json, write_text
from support.flags import integer, real
from support.logger import progress, say
from support.policies import Policy, Question
from tools.rollouts import Judge, Outcome, Random, Recorded, Trial, film
from tools.scores import row_of, table
from tools.starts import Start, add_model_flags, open_for_one_robot, results_folder, training_episodes
from train_ctrlworld import WorldModel

FORMAT = 1
JUDGED = 8000  # frames that --success is asked about


class Network(nn.Module):
    """From the last two frames' latents and the instruction, `outputs` numbers."""

    def __init__(self, numbers: int, text_width: int, width: int, outputs: int) -> None:
        super().__init__()
        self.latent_embed = Linear(2 * numbers, width)
        words = nn.EmbeddingBag(text.BUCKETS, width, mode="sum", padding_idx=0)
        self.text_embed = Linear(text_width, width) if text_width else words
        nn.init.zeros_(self.text_embed.weight)
        self.blocks = nn.ModuleList(SwiGLU(width, width, bias=True) for _ in range(3))
        self.head = zeroed(Linear(width, outputs))

    def forward(self, seen: Tensor, instruction: Tensor) -> Tensor:
        """`seen` is (..., B, 2 × numbers), and `instruction` is `text_embed` of each episode's text, (B, width)."""
        x = self.latent_embed(seen) + instruction
        for block in self.blocks:
            x = x + block(F.layer_norm(x, x.shape[-1:]))
        return self.head(x)


def features(previous: Tensor, current: Tensor) -> Tensor:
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
        self.embodiment = model.embodiments[saved["embodiment"]]
        self.actor = Network(*saved["sizes"]).to(model.device)
        checkpoints.load_weights(self.actor, saved["actor"], "the agent")

    @classmethod
    def load(cls, path: Path, model: WorldModel, embodiment: str) -> "AgentPolicy":
        saved = load_pt(path / "agent.pt" if path.is_dir() else path)
        require(isinstance(saved, dict) and saved.get("kind") == "agent", f"{path} is not from `run.sh agent`")
        require(saved["format"] <= FORMAT, f"{path} is from a later flatworld")
        is_its_own = saved["sees"] == view_of(model, embodiment)
        require(is_its_own, f"{path} was trained in a model with another codec, robot or statistics")
        return cls(saved, model)

    def reset(self, count: int) -> None:
        self.previous: Tensor | None = None

    @torch.no_grad()
    def act(self, questions: list[Question]) -> list[Any]:
        if self.previous is None:
            self.batch = self.model.conditions([question.instruction for question in questions])
        past, _ = self.model.perceive(np.stack([question.frames for question in questions]), self.batch)
        seen = features(past[:, -1] if self.previous is None else self.previous, past[:, -1])
        outputs = self.actor(seen, self.actor.text_embed(self.batch["text"])).cpu().numpy()
        self.previous = past[:, -1]
        if "choices" in self.embodiment:
            return [self.embodiment["choices"][choice] for choice in outputs.argmax(1)]
        low, high = usual_actions(self.embodiment)
        return list(low + (np.tanh(outputs) + 1) / 2 * (high - low))


def view_of(model: WorldModel, embodiment: str) -> str:
    """What gives an agent's inputs and outputs their meaning."""
    own: Any = model.embodiments[embodiment]
    low, high = own.get("usual", [own["low"], own["high"]])
    return to_json([model.latent_identity, embodiment, low, high, own.get("choices")])


# ---------------------------------------------------------------------------------------------------------- training


@torch.no_grad()
def encode_starts(model: WorldModel, episodes: list[Start], each: int) -> data.Batch:
    """The first frame of each training episode and some others, as the model starts from them."""
    rng = np.random.default_rng(0)
    chosen = [(start, row) for start in episodes for row in [0, *rng.integers(start.window.end, size=each - 1)]]
    parts = []
    for first in range(0, len(chosen), 64):
        some = chosen[first : first + 64]
        batch = model.conditions([start.instruction for start, _ in some])
        past, state = model.perceive(np.stack([start.frames(row) for start, row in some]), batch)
        poses = np.stack([start.window.cache.actions(start.window.episode)[row, -1] for start, row in some])
        parts.append(batch | model.recall(past[:, -1], poses) | {"past": past, "previous": past[:, -1], "state": state})
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def learn_judge(model: WorldModel, episodes: list[Start], judge: Judge) -> None:
    """A user's function has no gradient, so the model learns what it says of the training frames."""
    every = sum(start.window.end for start in episodes) // JUDGED + 1
    parts = []
    for start in episodes:
        rows = range(start.window.end - 1, -1, -every)
        states = start.window.cache.state(start.window.episode)
        outcomes = [Outcome(start.frames(row), states[row] if model.state_dim else None) for row in rows]
        labels = [Trial.judged(judge, outcome, start.instruction).success for outcome in outcomes]
        batch = model.conditions([start.instruction] * len(rows))
        with torch.no_grad():
            past, _ = model.perceive(np.stack([outcome.frames for outcome in outcomes]), batch)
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


def worst_reward(rewards: Tensor, model: WorldModel, args: Namespace) -> Tensor:
    """In the units of `reward_in`: the worst in the data, or of each episode's (T, B) if that is lower."""
    embodiment = model.embodiments[args.embodiment]
    mean, deviation = embodiment["reward"] if args.objective == "reward" else (model.worst_reward, 1)
    return rewards.detach().amin(0).clamp_max((model.worst_reward - mean) / deviation)


def lambda_returns(rewards: Tensor, values: Tensor, leaves: Tensor, worst: Tensor, args: Namespace) -> Tensor:
    """All are (T, B), for the frame that each step led to. A return is a weighted mean of rewards.

    If a step `leaves` known ground, it and all that follow earn the `worst` reward.
    """
    returns = [values[-1]]
    for step in reversed(range(len(rewards))):
        later = torch.lerp(values[step], returns[-1], args.return_lambda)
        returns.append(torch.lerp(torch.lerp(rewards[step], later, args.discount), worst, leaves[step]))
    return torch.stack(returns[:0:-1])


def without_outliers(gradient: Tensor) -> Tensor:
    """A glancing contact gives one episode a gradient that would drown the others, so each is cut to 3 medians."""
    norms = gradient.norm(dim=(1, 2), keepdim=True)
    return gradient * (3 * norms.median() / norms.clamp_min(1e-20)).clamp_max(1)


def train(model: WorldModel, starts: data.Batch, sizes: list[int], args: Namespace) -> Network:
    actor = Network(*sizes).to(model.device)
    numbers, text_width, width, _ = sizes
    critic = Network(numbers, text_width, width, 1).to(model.device)
    slow_critic = copy.deepcopy(critic).requires_grad_(False)
    optimizers = [MuonAdamW(network, args, ("embed", "head")) for network in (actor, critic)]
    is_discrete = bool(model.action_choices)
    episodes = {name: value[: args.batch_size] for name, value in starts.items()}
    has_left = torch.zeros(args.batch_size, dtype=torch.bool, device=model.device)
    for step in progress(range(args.max_steps), desc="agent"):
        # Episodes start anew at random, so that they last --frames on average, and when they have left known ground.
        drawn = torch.randint(len(starts["past"]), (args.batch_size,), device=model.device)
        goes_on = torch.rand(args.batch_size, device=model.device) > (args.horizon / args.frames if step else 1)
        goes_on &= ~has_left
        for name, value in starts.items():
            mask = goes_on.view(-1, *[1] * (value.ndim - 1))
            episodes[name] = torch.where(mask, episodes[name].detach(), value[drawn]) if step else value[drawn]

        # Imagine
        instruction = actor.text_embed(episodes["text"])
        seen = [features(episodes["previous"], episodes["past"][:, -1])]
        rewards = []
        outputs = []
        novelties = []
        for _ in range(args.horizon):
            blurred = seen[-1].detach() + args.latent_noise * torch.randn_like(seen[-1])  # true frames are not as clean
            outputs.append(actor(blurred, instruction))
            held = (-1, model.actions_per_latent, -1)
            wish = outputs[-1][:, None]
            wish.register_hook(without_outliers)
            actions = choose(wish, is_discrete, args.action_noise).expand(held)
            episodes["previous"] = episodes["past"][:, -1]
            episodes["past"], outcomes = model.dream(episodes["past"], episodes["state"], actions, episodes)
            episodes["state"] = outcomes["state"]
            seen.append(features(episodes["previous"], episodes["past"][:, -1]))
            rewards.append(reward_in(outcomes, model, args))
            meant = actions if is_discrete else wish.tanh().expand(held)  # the noise is not its fault
            novelties.append(model.novelty_of(episodes["previous"], episodes["past"][:, -1], meant, episodes))

        # The actor climbs the returns, and the critic learns them.
        path = torch.stack(seen)
        values = slow_critic(path[1:], slow_critic.text_embed(episodes["text"]))[..., 0]
        leaves = torch.stack(novelties) > (args.novelty_limit or math.inf)
        has_left = leaves.any(0)
        earned = torch.stack(rewards)
        returns = lambda_returns(earned, values, leaves.float(), worst_reward(earned, model, args), args)
        actor_loss = args.saturation * torch.stack(outputs).square().mean() - returns.mean()
        guesses = critic(path[:-1].detach(), critic.text_embed(episodes["text"]))[..., 0]
        (actor_loss + F.mse_loss(guesses, returns.detach())).backward()
        for network, optimizer in zip((actor, critic), optimizers):
            optimizer.set_lr(cosine(step, args))
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        update_average(slow_critic, critic, args.critic_ema, step)
    require(all(weight.isfinite().all() for weight in actor.parameters()), "the agent diverged: lower --lr")
    return actor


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
    parser.add_argument("--objective", choices=["reward", "success"], help="by default reward, if the data have it")
    parser.add_argument("--success", help="FILE.py:FUNCTION that judges each frame, in place of the model")
    parser.add_argument("--novelty_limit", type=real(), default=1.0, help="past it, all earns the worst; 0 has none")
    parser.add_argument("--frames", type=integer(1), default=25, help="in an episode")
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
    folder = Path(args.out or results_folder(checkpoint, f"agent-{args.seed}"))
    lock = claim(folder, "another agent is being trained in")
    require(not (folder / "agent.pt").exists(), f"{folder} holds an agent already: give another --out or --seed")

    is_in_the_data = args.objective in model.embodiments[embodiment] and not judge
    episodes = training_episodes(
        checkpoint, held_out[0], args.train_episodes, args.objective if is_in_the_data else None
    )
    if judge:
        ranks.seed(model.device, args.seed)
        learn_judge(model, episodes, judge)
    starts = encode_starts(model, episodes, each=8)
    text_width = starts["text"].shape[1] if starts["text"].is_floating_point() else 0
    sizes = [starts["previous"][0].numel(), text_width, args.width, len(model.action_choices or []) or model.action_dim]
    save(folder / ".agent.pt", Network(*sizes).state_dict())  # a disk that is full says so now, and this keeps room
    cpu.keep_freed_memory()
    ranks.seed(model.device, args.seed)
    began = time.monotonic()
    actor = train(model, starts, sizes, args)
    seconds = time.monotonic() - began
    saved = {"kind": "agent", "format": FORMAT, "actor": actor.state_dict(), "sizes": sizes, "args": vars(args)}
    saved |= {"embodiment": embodiment, "sees": view_of(model, embodiment)}
    (folder / ".agent.pt").unlink()
    save(folder / "agent.pt", saved, rescue=True)
    lock.release()
    say(f"trained for {seconds:.0f} s; `run.sh policy agent:{folder}` runs it again")

    trial = Trial(model, held_out, args.frames, seed=args.seed, judge=judge, novelty_limit=args.novelty_limit)
    cache = held_out[0].window.cache
    rows = []
    rivals = {"random": Random(model, embodiment, args.seed), "recorded": Recorded()}
    for name, policy in {"agent": AgentPolicy(saved, model), **rivals}.items():
        imagined = trial.run(policy, in_true_world=False)
        true = trial.run(policy, in_true_world=True) if trial.has_true_world else []
        rows.append(row_of(name, trial, imagined, true))
        for index, rollout in enumerate(imagined[:4] if name == "agent" else []):
            film(folder / f"agent_{index}.mp4", [*true[index : index + 1], rollout], cache.source.fps / cache.stride)
    write_text(folder / "scores.json", to_json({"train_seconds": seconds, "policies": rows}, indent=2))
    say(f"{len(held_out)} held-out starts, {args.frames} frames each, with 95% intervals:\n{table(rows)}")


if __name__ == "__main__":
    run_main(main)
