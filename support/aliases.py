"""The flags of the reference trainers, so that their command lines work here: other names, and flags with no effect."""

import os

from support import flags
from support.flags import Args, ArgumentParser
from support.logger import say

# By kind of model: their name → ours.
ALIASES = {
    "tokenizer": {
        "H": "height",
        "W": "width",
        "C": "channels",
        "data_dirs": "data",
        "ckpt_dir": "out",
        "val_every": "eval_every",
        "val_batches": "eval_batches",
    },
    "ctrlworld": {
        "dataset_root": "data",
        "output_dir": "out",
        "init_ckpt_path": "init",
        "ckpt_path": "init",
        "clip_model_path": "text_encoder",
        "blocks": "depth",
        "workers": "num_workers",
        "train_batch_size": "batch_size",
        "per_device_batch": "batch_size",
        "gradient_accumulation_steps": "grad_accum",
        "learning_rate": "lr",
        "max_train_steps": "max_steps",
        "max_grad_norm": "clip",
        "save_total_limit": "keep",
        "checkpointing_steps": "save_every",
        "save_steps": "save_every",
        "validation_steps": "eval_every",
        "video_steps": "video_every",
        "log_steps": "log_every",
    },
    "moe": {
        "peak_lr": "lr",
        "warmup": "warmup_steps",
        "ckpt_every": "save_every",
        "data_seed": "seed",
    },
}
# run.sh takes these for every stage.
LOCATIONS = {"data_dirs": "data", "dataset_root": "data", "output_dir": "out", "ckpt_dir": "out"}
NO_EFFECT = {
    "tokenizer": ["shard_cache_size", "prefetch_factor", "samples_per_shard", "val_samples_per_shard", "print_every"],
    "moe": ["shuffle_buffer"],
}
MMBENCH2_FOLDERS = ["data/expert-shards", "data/mixed-large-shards", "data/mixed-small-shards", "data/zeros-shards"]
MMBENCH2_VALIDATION = "data/val-shards"


def add_reference_flags(parser: ArgumentParser, kind: str) -> None:
    parser.aliases = LOCATIONS | ALIASES.get(kind, {})
    group = parser.add_argument_group("for the reference trainer's command lines")
    for name in NO_EFFECT.get(kind, []):
        group.add_argument(f"--{name}", type=flags.integer(), default=0, help="has no effect")
    if kind == "tokenizer":
        group.add_argument("--channels", type=flags.integer(3, 3), default=3, help="frames are always RGB")
    if kind == "ctrlworld":
        group.add_argument("--bf16", action=flags.Switch, help="the same as --precision bf16")
        group.add_argument("--mixed_precision", choices=["no", "fp16", "bf16"], help="the same as --precision")
        group.add_argument("--report_to", choices=["wandb", "none"], help="wandb's project is then ctrlworld")


def apply_reference_flags(args: Args, kind: str) -> None:
    for name in NO_EFFECT.get(kind, []):
        if name in args.given and getattr(args, name):
            say(f"--{name} has no effect here")
    if kind == "tokenizer":
        use_mmbench2_folders(args)
    if kind == "ctrlworld":
        translate_accelerate_flags(args)


def use_mmbench2_folders(args: Args) -> None:
    """mmbench2 needs no --data, because it looks in these folders."""
    found = [flags.path(folder) for folder in MMBENCH2_FOLDERS if os.path.isdir(folder)]
    if found and args.arch == "mmbench2" and args.is_default("data"):
        args.data = found
        if os.path.isdir(MMBENCH2_VALIDATION) and args.is_default("val_data_dir"):
            args.val_data_dir = [flags.path(MMBENCH2_VALIDATION)]


def translate_accelerate_flags(args: Args) -> None:
    args.refuse_unless("precision" not in args.new, "bf16 mixed_precision", "--precision sets the precision")
    precision = "bf16" if args.bf16 else args.mixed_precision
    if args.given & {"bf16", "mixed_precision"} and precision and "precision" not in args.given:
        args.precision = "fp32" if precision == "no" else precision
    if "report_to" in args.given:
        args.wandb_project = (args.wandb_project or "ctrlworld") if args.report_to == "wandb" else None
