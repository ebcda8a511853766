"""Clone a small policy from recorded episodes. It sees every camera and the robot's state.

python docs/clone.py DATASET --out cloned.pt
bash run.sh policy docs/clone.py:load:cloned.pt

It leaves out the episodes that are marked as failures, and those that the world model holds out.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import flatworld

SIZE = 64  # of the pictures that it looks at
Examples = tuple[Tensor, Tensor, Tensor]  # what is seen (N, ...), the states (N, S), and the next actions (N, n, A)


def cnn() -> nn.Sequential:
    network = nn.Sequential()
    for inputs, outputs in ((3, 16), (16, 32), (32, 32)):
        network.extend([nn.Conv2d(inputs, outputs, 4, 2, 1), nn.ReLU()])
    return network.extend([nn.Flatten(), nn.Linear(32 * (SIZE // 8) ** 2, 64), nn.LayerNorm(64), nn.Tanh()])


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, outputs))


def shrunk(frames: Tensor) -> Tensor:
    """(N, V, 3, H, W) uint8, at the policy's size."""
    small = F.interpolate(frames.flatten(0, 1).float(), SIZE, mode="area")
    return small.round().byte().unflatten(0, frames.shape[:2])


class Policy(nn.Module):
    """It predicts the next n actions, scaled to ±1, and carries out the first half."""

    def __init__(self, views: int, states: Tensor, actions: Tensor) -> None:
        """The examples' states and actions give their sizes and their scales."""
        super().__init__()
        self.eyes = nn.ModuleList(cnn() for _ in range(views))
        self.head = mlp(64 * views + states.shape[1], actions[0].numel())
        self.state_mean = nn.Buffer(states.mean(0))
        self.state_std = nn.Buffer((states - self.state_mean).square().mean(0).sqrt() + 1e-3)
        self.low = nn.Buffer(actions.amin((0, 1)).expand_as(actions[0]).clone())
        self.high = nn.Buffer(actions.amax((0, 1)).expand_as(actions[0]) + 1e-6)

    def look(self, frames: Tensor) -> Tensor:
        pictures = (frames / 64 - 2).unbind(1)
        return torch.cat([eye(own.to(memory_format=torch.channels_last)) for eye, own in zip(self.eyes, pictures)], 1)

    def forward(self, seen: Tensor, states: Tensor) -> Tensor:
        features = torch.cat([self.look(seen), (states - self.state_mean) / self.state_std], 1)
        return self.head(features).view(-1, *self.low.shape)

    def loss(self, seen: Tensor, states: Tensor, actions: Tensor) -> Tensor:
        return F.mse_loss(self(seen, states), 2 * (actions - self.low) / (self.high - self.low) - 1)

    @torch.no_grad()
    def plan(self, seen: Tensor, states: Tensor) -> Tensor:
        """(N, n, A), in the dataset's units."""
        return torch.lerp(self.low, self.high, (self(seen, states).clamp(-1, 1) + 1) / 2)

    def act(self, frames: np.ndarray, instruction: str, state: np.ndarray | None = None) -> np.ndarray:
        states = torch.tensor([] if state is None else state, dtype=torch.float32)[None]
        (actions,) = self.plan(shrunk(torch.from_numpy(frames)[None]), states)
        return actions[: len(actions) // 2].numpy()


def load(file: str) -> Policy:
    weights = torch.load(file)
    assert "state_mean" in weights, f"{file} is not a policy of clone.py"
    views = len({name.split(".")[1] for name in weights if name.startswith("eyes.")})
    policy = Policy(views, weights["state_mean"][None], weights["low"][None])
    policy.load_state_dict(weights)
    return policy


def examples_in(episode: "flatworld.Episode") -> Examples:
    """Each frame, with the actions of the next 0.4 seconds. Past the episode's end, its last action is held."""
    assert episode.actions is not None, "this dataset has no actions"
    actions = torch.from_numpy(episode.actions)
    count = len(actions)
    ahead = torch.arange(count)[:, None] + torch.arange(2 * max(1, round(episode.fps / 5)))
    states = torch.zeros(count, 0) if episode.state is None else torch.from_numpy(episode.state[:count])
    return torch.from_numpy(episode.frames[:count]), states, actions[ahead.clamp_max(count - 1)]


def joined(parts: list[Examples]) -> Examples:
    assert parts, "there is no successful episode to learn from"
    seen, states, actions = map(torch.cat, zip(*parts))
    return seen, states, actions


def train(policy: Policy, datasets: list[Examples], steps: int, batch_size: int = 32) -> None:
    """Each dataset has an equal share of a batch."""
    torch.set_flush_denormal(True)  # such tiny numbers arise late in training, and a CPU is very slow on them
    optimizer = torch.optim.AdamW(policy.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, steps + 1, pct_start=0.1)
    for step in range(1, steps + 1):
        parts = []
        for seen, states, actions in datasets:
            rows = torch.randint(len(seen), (batch_size // len(datasets),))
            parts.append((seen[rows], states[rows], actions[rows]))
        loss = policy.loss(*joined(parts))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 1000 == 0:
            print(f"step {step} of {steps}: loss {loss.item():.4f}", flush=True)


def new_file(name: str) -> str:
    if Path(name).exists() or not Path(name).parent.is_dir():
        raise argparse.ArgumentTypeError(f"{name} must be a new file, in a folder that exists")
    return name


def make_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--out", type=new_file, required=True, help="the file to write the policy to")
    parser.add_argument("--steps", type=int, default=3000, help="of training")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--init", help="a policy to go on from")
    parser.add_argument("--episodes", type=int, help="learn from only the first so many")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    successes = (episode for episode in flatworld.episodes(args.dataset, size=SIZE) if episode.success is not False)
    examples = [examples_in(episode) for episode in itertools.islice(successes, args.episodes)]
    print(f"cloning {len(examples)} of those episodes", flush=True)
    frames, states, actions = joined(examples)
    del examples  # or every frame would be in memory twice
    policy = load(args.init) if args.init else Policy(frames.shape[1], states, actions)
    train(policy, [(frames, states, actions)], args.steps)
    torch.save(policy.state_dict(), args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
