"""stable-worldmodel's LeWM and its CEM solver.

The package has the network, SIGReg and the solver. The recipe is that of its script scripts/train/lewm.py: AdamW with
a cosine, ImageNet's pixel statistics and standardised actions. Its sizes and batch are for a GPU, so `tiny` has less.
"""

import math
from argparse import Namespace
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_worldmodel import PlanConfig
from stable_worldmodel.solver import CEMSolver
from stable_worldmodel.wm.lewm import LeWM
from stable_worldmodel.wm.lewm.module import MLP, Embedder, Predictor
from stable_worldmodel.wm.loss import SIGReg
from torch import Tensor, nn
from transformers import ViTConfig, ViTModel

import data
from parts.jepa import planner
from sources.worlds.environment import State
from tools.bench import worker
from tools.bench.races.tasks import Clips, Goals, Stopwatch, cache_of, serve, trial_seconds
from tools.pusht import ARENA

HISTORY = 3  # frames
HORIZON = 5  # blocks of actions, all of which are carried out before the next plan
IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225])[:, None, None]

# fmt: off
DOCUMENTED = Namespace(
    side=224, patch=14, width=192, encoder_depth=12, encoder_heads=3, embedding=192, depth=6, heads=16, head_width=64,
    hidden=2048, dropout=0.1, directions=1024, batch_size=128, rates=(5e-5, 1.5e-4, 5e-4),
)
TINY = Namespace(
    side=64, patch=16, width=64, encoder_depth=3, encoder_heads=2, embedding=16, depth=2, heads=2, head_width=32,
    hidden=128, dropout=0.0, directions=128, batch_size=64, rates=(3e-4, 1e-3, 3e-3, 1e-2),
)
# fmt: on


def build(sizes: Namespace, action_width: int) -> Any:
    config = ViTConfig(
        image_size=sizes.side,
        patch_size=sizes.patch,
        hidden_size=sizes.width,
        intermediate_size=4 * sizes.width,
        num_hidden_layers=sizes.encoder_depth,
        num_attention_heads=sizes.encoder_heads,
    )
    predictor = Predictor(
        num_frames=HISTORY,
        input_dim=sizes.embedding,
        hidden_dim=sizes.width,
        output_dim=sizes.width,
        depth=sizes.depth,
        heads=sizes.heads,
        dim_head=sizes.head_width,
        mlp_dim=sizes.hidden,
        dropout=sizes.dropout,
    )
    return LeWM(
        encoder=ViTModel(config, add_pooling_layer=False),
        predictor=predictor,
        action_encoder=Embedder(input_dim=action_width, emb_dim=sizes.embedding),
        projector=MLP(sizes.width, sizes.hidden, sizes.embedding, nn.BatchNorm1d),
        pred_proj=MLP(sizes.width, sizes.hidden, sizes.embedding, nn.BatchNorm1d),
    )


class Side:
    def __init__(self, bench: Namespace) -> None:
        self.bench = bench
        self.sizes = TINY if bench.preset == "tiny" else DOCUMENTED
        self.task = Goals(bench)
        self.skip = self.task.args.frame_stride
        # Its own Push-T takes offsets from the pusher, where the data have places.
        self.has_offsets = self.task.is_pusht
        cache = cache_of(self.task.args, (self.sizes.side, self.sizes.side))
        dense = [data.with_every_frame(cache)]  # its windows start at any step
        self.train, self.val = (data.at_every_step(part, dense) for part in data.split([cache], HISTORY + 1))
        rows = np.concatenate([self.actions(window, window.end) for window in self.train.episodes()])
        self.action_mean = rows.mean(0)
        self.action_std = rows.std(0) + 1e-6
        self.sigreg = SIGReg(num_proj=self.sizes.directions).to(bench.device)

    def actions(self, window: data.Window, end: int) -> np.ndarray:
        """(steps, A), from the window's start to this row."""
        actions = window.cache.actions(window.episode)[window.start + 1 : end, 0]
        if self.has_offsets:
            return actions - window.cache.state(window.episode)[window.start : end - 1, :2]
        return actions

    def read(self, window: data.Window) -> data.Batch:
        end = window.start + self.train.span
        actions = (self.actions(window, end) - self.action_mean) / self.action_std
        return {
            "pixels": torch.tensor(window.cache.frames(window.episode)[window.start : end : self.skip, 0]),
            "action": torch.tensor(actions).view(HISTORY, -1),
        }

    def normalised(self, pixels: Tensor) -> Tensor:
        pixels = pixels.to(self.bench.device)
        return (pixels / 255 - IMAGENET_MEAN.to(pixels.device)) / IMAGENET_STD.to(pixels.device)

    def loss(self, model: Any, batch: data.Batch) -> Tensor:
        with worker.autocast(self.bench):
            inputs = {"pixels": self.normalised(batch["pixels"]), "action": batch["action"].to(self.bench.device)}
            encoded = model.encode(inputs)
            embeddings = encoded["emb"]
            predicted = model.predict(embeddings[:, :-1], encoded["act_emb"])
            return (predicted - embeddings[:, 1:]).square().mean() + 0.09 * self.sigreg(embeddings.transpose(0, 1))

    def fit(self, rate: float, seconds: float) -> tuple[Any, float, int]:
        """The model, its seconds and its steps. The schedule follows the clock, so that it ends when the time does."""
        torch.manual_seed(0)
        model = build(self.sizes, self.skip * len(self.action_mean)).to(self.bench.device)
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=1e-3, fused=True)
        clips = Clips(self.train, self.train.span, self.read)
        sampler = torch.utils.data.RandomSampler(clips, num_samples=10**9)
        workers = 0 if self.bench.device == "cpu" else 6  # on a CPU they would take the model's cores
        batches = iter(torch.utils.data.DataLoader(clips, self.sizes.batch_size, sampler=sampler, num_workers=workers))
        watch = Stopwatch(self.bench)
        steps = 0
        while watch.seconds < seconds:
            progress = watch.seconds / seconds
            optimizer.param_groups[0]["lr"] = rate * min(100 * progress, (1 + math.cos(math.pi * progress)) / 2)
            with watch:
                for _ in range(5):
                    self.loss(model, next(batches)).backward()
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                    optimizer.zero_grad()
                    steps += 1
        return model.eval(), watch.seconds, steps

    @torch.no_grad()
    def held_out_loss(self, model: Any) -> float:
        torch.manual_seed(0)
        windows = self.val.spread(1024)
        parts = math.ceil(len(windows) / self.sizes.batch_size)
        batches = [torch.utils.data.default_collate(list(map(self.read, windows[i::parts]))) for i in range(parts)]
        return float(np.mean([self.loss(model, batch).item() for batch in batches]))

    def picture(self, state: State) -> Tensor:
        """(1, 1, 3, H, W): one environment's history of one frame."""
        return self.normalised(torch.tensor(self.task.world.render(state, self.sizes.side, self.sizes.side)[None, :1]))

    def control(self, model: Any, pairs: Sequence[tuple[State, State]], seed: int) -> list[list[State]]:
        world = self.task.world
        budget = self.task.args.budget
        solver = CEMSolver(model, num_samples=300, n_steps=30, topk=30, device=self.bench.device, seed=seed)
        config = PlanConfig(horizon=HORIZON, receding_horizon=HORIZON, action_block=self.skip)
        solver.configure(action_space=Box(-1, 1, (1, world.action_dim)), n_envs=1, config=config)
        paths = []
        for start, goal in pairs:
            path = [start]
            step = world.simulator(start)
            while len(path) <= budget and not world.reached(path[-1], goal):
                unused = torch.zeros(1, 1, solver.action_dim)  # it expects this entry
                plan = solver.solve({"pixels": self.picture(path[-1]), "goal": self.picture(goal), "action": unused})
                actions = plan["actions"].view(-1, world.action_dim).numpy() * self.action_std + self.action_mean
                for action in actions[: budget + 1 - len(path)]:
                    if self.has_offsets:
                        action = (path[-1][:2] + action).clip(0, ARENA)
                    planner.walk(world, step, path, action[None], goal)
            paths.append(path)
        return paths


def race(bench: Namespace) -> dict[str, Any]:
    side = Side(bench)
    trials = {rate: side.held_out_loss(side.fit(rate, trial_seconds(bench))[0]) for rate in side.sizes.rates}
    rate = side.sizes.rates[int(np.nanargmin(list(trials.values())))]
    model, seconds, steps = side.fit(rate, bench.seconds)
    torch.save(model.state_dict(), Path(bench.folder, "weights.pt"))
    return side.task.score(lambda pairs, seed: side.control(model, pairs, seed)) | {
        "seconds": seconds,
        "version": f"stable-worldmodel {version('stable-worldmodel')}",
        "rates": [rate],
        "steps": [steps],
        "trials": [{str(rate): loss for rate, loss in trials.items()}],
    }


if __name__ == "__main__":
    serve(race)
