"""nano-world-model's protocol on Push-T (its docs/evaluation.md). This runs in stable-worldmodel's Python.

python -m tools.bench.pusht_prediction KEY FOLDER SETTINGS
"""

import json
import math
import statistics
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor

from support import metrics, video
from support.errors import run_main
from support.logger import progress
from support.storage.files import to_json, write_text
from tools.bench import pusht_data
from tools.bench.blocks import BLOCK
from tools.bench.runs import cpu_minutes, seeds_of, train
from train_ctrlworld import WorldModel

SIDE = 256
STEPS = 3 * BLOCK  # in a clip
VGG = "timm/vgg16.tv_in1k"  # torchvision's weights
TOKENIZER_FLAGS = """--n_latents 8 --small_weight 0 --coverage_weight 0 --lpips_weight 0 --eval_every 0
--eval_batches 1 --dino none --save_every 4000"""
WORLD_FLAGS = """--size 256 --kept_frames 15000 --past_actions --num_history 0 --state_dynamics false --miss_rate 0
--train_chunks 12 --unroll 3 --batch_size 48 --lr 5e-3 --current_noise 0.1 --outcome_steps 0 --eval_every 0
--eval_batches 1 --dino none --no_sample_video --save_every 0"""


def held_out_clips(args: Namespace) -> list[tuple[np.ndarray, np.ndarray]]:
    """The states of each clip's four frames, and the actions between them."""
    clips = []
    for replay in pusht_data.clean_replays(args.data, args.split):
        for start in range(len(replay["actions"]) - STEPS + 1):
            clips.append((replay["state"][start : start + STEPS + 1 : BLOCK], replay["actions"][start : start + STEPS]))
    return [clips[place] for place in np.random.default_rng(42).permutation(len(clips))[: args.test_cases or 256]]


@torch.no_grad()
def score(folder: Path, perceptual: dict[str, metrics.LPIPS], args: Namespace) -> dict[str, float]:
    world = WorldModel.load(folder / "ctrlworld", args.device)
    columns: dict[str, list[Tensor]] = {}
    shown = []
    clips = held_out_clips(args)
    for states, actions in progress(clips, desc="scoring clips"):
        frames = torch.tensor(np.stack([pusht_data.picture(state, SIDE) for state in states])).permute(0, 3, 1, 2)
        world.reset(frames[None, :1])
        predicted = world.step(actions.reshape(1, 3, -1))[0, :, 0].cpu() / 255
        truth = frames[1:] / 255
        for suffix, guess in {"": predicted, "_copy": frames[:1] / 255}.items():
            each = guess.expand_as(truth)
            scores = {"psnr": -10 * (metrics.squared_error(each, truth) + 1e-8).log10()}
            scores["ssim"] = metrics.ssim(each, truth)
            scores |= {name: lpips(guess, truth) for name, lpips in perceptual.items()}
            for name, values in scores.items():
                columns.setdefault(name + suffix, []).append(values)
        shown.append(torch.stack([truth, predicted]))
        del shown[2:]
    video.write_png(folder / "clips.png", video.grid(video.to_uint8(torch.cat(shown, 1))))
    return {name: torch.cat(values).mean().item() for name, values in columns.items()} | {"clips": len(clips)}


def measure(folder: Path, args: Namespace) -> dict[str, Any]:
    perceptual = {"lpips": metrics.LPIPS("vgg", Path(hf_hub_download(VGG, "model.safetensors")))}
    if args.lpips_weights:
        perceptual["lpips_alex"] = metrics.LPIPS("alex", Path(args.lpips_weights))
    dataset = Path(args.cache, "prediction", f"pusht-{args.effort:g}")
    pusht_data.make_dataset(dataset, pusht_data.demos_in(args.data), math.ceil(10 * args.effort), SIDE, SIDE, 25)
    rows = []
    for seed in seeds_of(args):
        run = folder / f"seed-{seed}"
        began = cpu_minutes()
        words = ["--max_steps", math.ceil(6000 * args.effort), "--seed", seed, "--data", dataset]
        train("tokenizer", run / "tokenizer", args, *TOKENIZER_FLAGS.split(), *words)
        train("ctrlworld", run / "ctrlworld", args, *WORLD_FLAGS.split(), *words, "--vae", run / "tokenizer")
        rows.append(score(run, perceptual, args) | {"cpu_minutes": cpu_minutes() - began})
    return {name: statistics.fmean(row[name] for row in rows) for name in rows[0]} | {"by_seed": rows}


def main() -> None:
    _, folder, settings = sys.argv[1:]
    result = measure(Path(folder), Namespace(**json.loads(settings)))
    write_text(Path(folder, "result.json"), to_json(result, indent=2))


if __name__ == "__main__":
    run_main(main)
