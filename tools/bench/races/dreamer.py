"""The dreamer4 package's tokenizer and dynamics, through its own trainers and sampler.

The recipe is that of its Moving MNIST scripts, its example of small pictures under actions: Muon at a constant rate,
an average of the weights, and no LPIPS. Their sizes and batches are for a GPU, so `tiny` has less. It also goes
without masking, the flow decoder, attention pools and the soft clamp, so as to learn more in a CPU's minutes.

It gets two things that ours has. Frames are tokenized one by one, and once. And it sees them less their median
image, at unit variance: on a light background its latents otherwise collapse, and it learns only the mean picture.
"""

import math
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from dreamer4 import DynamicsWorldModel, VideoTokenizer, dreamer4
from dreamer4.trainers import BehaviorCloneTrainer, VideoTokenizerTrainer
from torch import Tensor

import data
from support import metrics
from tools.bench.races.tasks import Clips, Rollouts, Stopwatch, serve, trial_seconds

CLIP = 5  # frames, for the dynamics
RATES = (3e-4, 1e-3, 3e-3, 1e-2)  # the first is its own
TOKENIZER_SHARE = 0.5  # of the time

# fmt: off
DOCUMENTED = Namespace(
    transformer={},
    patches_a_side=8,
    tokenizer={
        "dim": 128, "dim_latent": 32, "num_latent_tokens": 32, "encoder_depth": 4, "decoder_depth": 4, "attn_heads": 8,
        "decoder_flow_steps": 4, "latent_grad_only_at_noise": True,
    },
    tokenizer_batch=320,
    dynamics={"dim": 512, "depth": 6, "attn_heads": 8, "attn_dim_head": 64},
    dynamics_batch=64,
)
TINY = Namespace(
    transformer={"use_attn_pool": False, "attn_softclamp_value": None},
    patches_a_side=4,
    tokenizer={
        "dim": 64, "dim_latent": 16, "num_latent_tokens": 8, "encoder_depth": 2, "decoder_depth": 2, "attn_heads": 2,
        "decoder_flow_steps": 0, "per_image_patch_mask_prob": (0.0, 0.0), "space_attention_use_pope": True,
    },
    tokenizer_batch=16,
    dynamics={
        "num_spatial_tokens": 8,  # one for each latent: pooling them into fewer would lose their order
        "dim": 64, "depth": 4, "time_block_every": 2, "attn_heads": 2, "attn_dim_head": 32, "num_register_tokens": 1,
        "policy_head_mlp_depth": 1, "value_head_mlp_depth": 1,
    },
    dynamics_batch=32,
)
# fmt: on


class Stage:
    """One of its trainers, with the time that it has had."""

    def __init__(self, trainer: Any, rate: float, bench: Namespace) -> None:
        self.trainer = trainer
        self.rate = rate
        self.watch = Stopwatch(bench)

    def train_until(self, seconds: float) -> None:
        """Its loop counts steps, so it is given those that fit in half of the time left, again and again."""
        self.trainer.model.train()
        while self.watch.seconds < seconds:
            done = self.trainer.num_train_steps
            fitting = done * (seconds - self.watch.seconds) / self.watch.seconds if done else 0
            self.trainer.num_train_steps += max(1, min(done, int(fitting / 2)))
            with self.watch:
                self.trainer()

    def best_model(self, judge: Callable[[Any], float]) -> Any:
        """Its weights or their average, which lags in a short run."""
        return max([self.trainer.model.eval(), self.trainer.ema_model.ema_model.eval()], key=judge)


class Dreamer:
    def __init__(self, bench: Namespace) -> None:
        self.bench = bench
        self.sizes = TINY if bench.preset == "tiny" else DOCUMENTED
        self.task = Rollouts(bench)
        self.cache = self.task.cache
        rows = np.tile(data.action_rows(self.task.train), self.cache.action_count)
        self.action_mean = torch.tensor(rows.mean(0))
        self.action_std = torch.tensor(rows.std(0) + 1e-6)
        self.background = data.median_image(self.task.train)
        self.pixel_std = (self.some_frames(self.task.train) / 255 - self.background).std() + 1e-6
        self.latents: dict[int, Tensor] = {}  # by episode

    def frames(self, window: data.Window, count: int = 1) -> Tensor:
        return torch.tensor(self.cache.frames(window.episode)[window.start : window.start + count, 0])

    def some_frames(self, windows: data.Windows) -> Tensor:
        return torch.cat([self.frames(window) for window in windows.spread(200)])

    def as_clips(self, frames: Tensor) -> Tensor:
        """(N, 3, H, W) uint8 → (N, 3, 1, H, W), standardised."""
        return ((frames / 255 - self.background) / self.pixel_std)[:, :, None]

    @torch.no_grad()
    def encode(self, tokenizer: Any, frames: Tensor) -> Tensor:
        """(N, 3, H, W) uint8 → (N, latents, channels)."""
        parts = [tokenizer.tokenize(self.as_clips(part).to(self.bench.device)) for part in frames.split(128)]
        return torch.cat(parts)[:, 0]

    @torch.no_grad()
    def decode(self, tokenizer: Any, latents: Tensor) -> Tensor:
        clips = tokenizer.decode(latents[:, None], *self.task.size).cpu()
        return (clips[:, :, 0] * self.pixel_std + self.background).clamp(0, 1)

    def reconstruction(self, tokenizer: Any) -> float:
        frames = self.some_frames(self.task.val)
        return metrics.psnr(
            (self.decode(tokenizer, self.encode(tokenizer, frames)) - frames / 255).square().mean().item()
        )

    def stage(self, trainer: Any, model: Any, clips: Clips, batch_size: int, rate: float, **more: Any) -> Stage:
        made = trainer(
            model,
            clips,
            batch_size=batch_size,
            learning_rate=rate,
            num_train_steps=0,
            use_ema=True,
            ema_decay=0.99,
            log_video=False,
            checkpoint_every=0,
            checkpoint_folder=self.bench.folder,
            cpu=self.bench.device == "cpu",
            accelerate_kwargs={"mixed_precision": "bf16" if self.bench.precision == "bf16" else "no"},
            **more,
        )
        return Stage(made, rate, self.bench)

    def tokenizer_stage(self, rate: float) -> Stage:
        height, width = self.task.size
        model = VideoTokenizer(
            patch_size=math.gcd(height, width) // self.sizes.patches_a_side,
            image_height=height,
            image_width=width,
            time_block_every=99,  # never
            attn_dim_head=32,
            use_causal_conv3d=True,
            lpips_loss_weight=0.0,
            use_loss_normalization=False,
            **self.sizes.tokenizer,
        )
        clips = Clips(self.task.train, 1, lambda window: self.as_clips(self.frames(window))[0])
        return self.stage(VideoTokenizerTrainer, model, clips, self.sizes.tokenizer_batch, rate)

    def encode_episodes(self, tokenizer: Any) -> None:
        for window in self.task.train.episodes():
            self.latents[window.episode] = self.encode(tokenizer, self.frames(window, window.end)).cpu()

    def standardised(self, actions: Tensor) -> Tensor:
        return (actions - self.action_mean) / self.action_std

    def read_latents(self, window: data.Window) -> data.Batch:
        actions = self.cache.actions(window.episode)[window.start + 1 : window.start + CLIP]
        return {
            "latents": self.latents[window.episode][window.start : window.start + CLIP],
            "continuous_actions": self.standardised(torch.tensor(actions).flatten(1)),
            "video": torch.empty(0, CLIP),  # the trainer looks at its length
        }

    def dynamics_stage(self, rate: float) -> Stage:
        model = DynamicsWorldModel(
            dim_latent=self.sizes.tokenizer["dim_latent"],
            num_latent_tokens=self.sizes.tokenizer["num_latent_tokens"],
            num_continuous_actions=len(self.action_mean),
            multi_token_pred_len=1,
            shortcut_loss_weight=0.05,
            **self.sizes.dynamics,
        )

        def collate(samples: list[data.Batch]) -> dict[str, Any]:  # cloning the actions does nothing for the score
            return torch.utils.data.default_collate(samples) | {"add_autoregressive_action_loss": False}

        passed_on = {"latents", "continuous_actions", "add_autoregressive_action_loss", "return_intermediates"}
        clips = Clips(self.task.train, CLIP, self.read_latents)
        options = {"collate_fn": collate, "valid_model_kwargs": passed_on}
        return self.stage(BehaviorCloneTrainer, model, clips, self.sizes.dynamics_batch, rate, **options)

    @torch.no_grad()
    def imagine(self, tokenizer: Any, model: Any, steps: int, start: Tensor, actions: Tensor) -> Tensor:
        """It sees no more frames at once than it was trained on."""
        actions = self.standardised(actions).to(self.bench.device)
        latents = self.encode(tokenizer, start)[:, None]
        for now in range(actions.shape[1]):
            first = max(0, now + 2 - CLIP)
            made = model.generate(
                now + 2 - first,
                num_steps=steps,
                batch_size=len(start),
                prompt_latents=latents[:, first:],
                prompt_continuous_actions=actions[:, first : now + 1],
                use_time_cache=False,
                store_agent_embed=False,
            )
            latents = torch.cat([latents, made[:, -1:]], 1)
        return self.decode(tokenizer, latents[:, 1:].flatten(0, 1)).unflatten(0, (len(start), -1))

    def score(self, tokenizer: Any, model: Any, steps: int = 2) -> dict[str, float]:
        torch.manual_seed(0)
        picture = Path(self.bench.folder, f"rollouts_in_{steps}_steps.png")
        return self.task.score(partial(self.imagine, tokenizer, model, steps), picture)


def best_stage(
    make: Callable[[float], Stage], judge: Callable[[Any], float], seconds: float, bench: Namespace
) -> tuple[Stage, dict[str, float]]:
    """Each rate gets a trial, and the best one's goes on. The others' time is not counted."""
    stages = []
    scores = {}
    for rate in RATES:
        torch.manual_seed(0)
        stages.append(make(rate))
        stages[-1].train_until(trial_seconds(bench))
        scores[str(rate)] = judge(stages[-1].trainer.model.eval())
    best = stages[int(np.nanargmax(list(scores.values())))]
    best.train_until(seconds)
    return best, scores


def race(bench: Namespace) -> dict[str, Any]:
    side = Dreamer(bench)
    transformer = dreamer4.AxialSpaceTimeTransformer

    def with_settings(**settings: Any) -> Any:  # VideoTokenizer does not pass these on
        return transformer(**settings | side.sizes.transformer)

    mock.patch.object(dreamer4, "AxialSpaceTimeTransformer", with_settings).start()
    first, first_trials = best_stage(side.tokenizer_stage, side.reconstruction, TOKENIZER_SHARE * bench.seconds, bench)
    tokenizer = first.best_model(side.reconstruction)
    with first.watch:
        side.encode_episodes(tokenizer)

    def judge(model: Any) -> float:
        return side.score(tokenizer, model)["score"]

    second, second_trials = best_stage(side.dynamics_stage, judge, bench.seconds - first.watch.seconds, bench)
    dynamics = second.best_model(judge)
    torch.save([tokenizer.state_dict(), dynamics.state_dict()], Path(bench.folder, "weights.pt"))
    results = [side.score(tokenizer, dynamics, steps) for steps in (2, 4)]  # 4 is its sampler's default
    return max(results, key=lambda result: result["score"]) | {
        "seconds": first.watch.seconds + second.watch.seconds,
        "version": f"dreamer4 {version('dreamer4')}",
        "rates": [first.rate, second.rate],
        "steps": [first.trainer.num_train_steps, second.trainer.num_train_steps],
        "trials": [first_trials, second_trials],
        "tokenizer_psnr": side.reconstruction(tokenizer),
    }


if __name__ == "__main__":
    serve(race)
