"""The flags that every trainer has."""

from support import ranks
from support.flags.parser import ArgumentParser
from support.flags.resolve import PRESETS
from support.flags.values import Switch, auto_or_path, boolean, integer, model, path, real, source
from support.storage import scripts

OPTIONAL_BOOL = {"type": boolean, "nargs": "?", "const": True, "metavar": "BOOL"}  # a switch whose default is neither


def add_job_flags(parser: ArgumentParser) -> None:
    """What a job is on, and how large it is. run.sh gives these to every stage."""
    group = parser.add_argument_group("run")
    group.add_argument("--data", nargs="+", type=source, default=[], help="paths, hf:OWNER/NAME, gym:ID or world:NAME")
    group.add_argument("--preset", choices=PRESETS, help="the model's size; by default tiny on CPU and MPS, else small")
    group.add_argument("--smoke", action=Switch, help="two steps, a short evaluation and a save, on little data")

    group = parser.add_argument_group("command")
    group.add_argument("--accept_data_changes", action=Switch, help="resume though episodes came, went or changed")

    group = parser.add_argument_group("machine")
    group.add_argument("--device", default="auto", help="cpu, cuda, mps or another accelerator")


def add_run_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("command")
    group.add_argument("--out", type=path, help="the run's folder; by default named after the script, under out/")
    group.add_argument("--config", type=path, help="a JSON file of flag values, such as a run's config.json")
    group.add_argument("--resume", type=auto_or_path, default="auto", help="a checkpoint; auto continues from --out")
    group.add_argument("--init", type=model, help="start from these weights: a checkpoint, a folder or hf:OWNER/NAME")
    group.add_argument("--eval_only", action=Switch, help="evaluate the checkpoint, and write under eval/")
    group.add_argument("--cache_only", action=Switch, help="build the caches that this run needs, and stop")
    group.add_argument("--wandb_project", help="log to this Weights & Biases project; offline without credentials")

    group = parser.add_argument_group("machine")
    group.add_argument("--precision", choices=ranks.DTYPES, help="by default fp32 on a CPU, else bf16 or fp16")
    group.add_argument("--compile", action=Switch, help="use torch.compile")
    group.add_argument("--num_workers", type=integer(), default=1, help="threads or processes that prepare batches")
    group.add_argument("--worker_processes", **OPTIONAL_BOOL, help="make them processes; by default only on a GPU")
    group.add_argument("--max_wall_hours", type=real(), default=0.0, help="evaluate, save and stop after this long")


def add_cache_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("run")
    group.add_argument("--min_usable", type=real(0, 1), default=0.5, help="least share of episodes that can be read")

    group = parser.add_argument_group("dataset")
    group.add_argument(
        "--max_episodes", type=integer(), default=0, help="use only a dataset's first so many; 0 uses all"
    )

    group = parser.add_argument_group("locations")
    group.add_argument("--cache", "--cache_dir", type=path, default="cache", help="folder for decoded data")


def add_video_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("dataset")
    group.add_argument("--cameras", nargs="+", default=[], help="views, by name or the end of a name; by default all")
    group.add_argument("--action_keys", nargs="+", default=[], help="columns to concatenate as the action")
    group.add_argument(
        "--frame_stride",
        "--frameskip",
        type=integer(),
        default=0,
        help="keep every k-th frame, with all the actions between; 0 keeps about 5 a second",
    )
    group.add_argument("--discrete_actions", **OPTIONAL_BOOL, help="whether actions are a few choices; else detected")
    group.add_argument(
        "--fit", choices=["stretch", "pad", "crop"], default="stretch", help="how to resize frames of another shape"
    )
    group.add_argument("--bgr", action=Switch, help="swap red and blue, for frames that OpenCV wrote the wrong way")
    group.add_argument(
        "--actions_lead",
        choices=["from", "to"],
        help="from: row t's action was taken after frame t. to: before it. By default as the format's writer does",
    )
    group.add_argument(
        "--held_out",
        nargs="+",
        default=[],
        help="episodes to hold out: a share such as 0.2, or numbers, ranges or names; else the dataset's own, or 0.1",
    )
    group.add_argument("--reader", type=integer(3, 4), default=4, help="3 reads actions as flatworld 0.2.0 did")

    group = parser.add_argument_group("run")
    group.add_argument("--max_trim", type=integer(), default=0, help="frames that a video may lack, all at its end")

    group = parser.add_argument_group("locations")
    group.add_argument("--stream_frames", action=Switch, help="decode each clip from the dataset, and cache none")


def add_mixing_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("mixing and fine-tuning")
    group.add_argument("--data_weights", nargs="+", type=real(1e-9), default=[], help="sampling weight of each --data")
    group.add_argument("--new_embodiment", action=Switch, help="keep none of --init's action statistics")


def add_optimizer_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("start")
    group.add_argument("--seed", type=integer(0, 2**32 - 1), default=0, help="seeds the weights and all sampling")
    group.add_argument("--optimizer", choices=["muon", "adamw"], default="muon", help="muon leaves vectors to AdamW")

    group = parser.add_argument_group("run")  # these also decide how many clips an evaluation takes
    group.add_argument("--batch_size", type=integer(1), default=8, help="clips in one rank's micro-batch")
    group.add_argument("--eval_batches", type=integer(1), default=16, help="batches in an evaluation, over all ranks")

    group = parser.add_argument_group("optimization")
    group.add_argument("--max_steps", type=integer(), default=1000, help="optimizer steps")
    group.add_argument("--grad_accum", type=integer(1), default=1, help="micro-batches in a step")
    group.add_argument("--lr", type=real(), default=1e-3, help="peak learning rate")
    group.add_argument("--min_lr", type=real(), help="where the cosine ends; by default --min_lr_ratio of --lr")
    group.add_argument("--min_lr_ratio", type=real(0, 1), default=0.1, help="1 gives a constant rate")
    group.add_argument("--warmup_steps", type=integer(), default=0, help="steps of linear warm-up")
    group.add_argument("--weight_decay", type=real(), default=0.01, help="decoupled decay, on matrices")
    group.add_argument("--clip", type=real(), default=1.0, help="largest gradient norm; 0 does not clip")
    group.add_argument("--nan_cap", type=integer(), default=50, help="non-finite steps in a row that a run survives")
    group.add_argument("--grad_checkpoint", action=Switch, help="recompute activations, to save memory")


def add_logging_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("logs")
    group.add_argument("--log_every", type=integer(), default=20, help="steps between rows of metrics.jsonl")
    group.add_argument("--eval_every", type=integer(), default=0, help="steps between evaluations")
    group.add_argument("--save_every", type=integer(), default=500, help="steps between checkpoints")
    group.add_argument("--keep", type=integer(), default=3, help="numbered checkpoints to keep; 0 keeps all")
    group.add_argument("--wandb_run_name", help="the run's name in Weights & Biases")
    group.add_argument("--wandb_entity", help="the Weights & Biases team")
    group.add_argument("--wandb_artifacts", action=Switch, help="upload checkpoints there too")


def add_common_flags(parser: ArgumentParser) -> None:
    add_job_flags(parser)
    add_run_flags(parser)
    add_cache_flags(parser)
    add_optimizer_flags(parser)
    add_logging_flags(parser)
    # A run also stores what was decided as each dataset was opened, and what only a run of an earlier version needs.
    parser.add_constants("readings", "legacy", role="records")
    parser.set_defaults(readings=[], legacy={})


def roles_of(kind: str) -> dict[str, str]:
    """Of the flags of a stored run: as the stock trainer of its kind declares them, or else the common ones."""
    if kind in scripts.STOCK_KINDS:
        return scripts.import_script(scripts.stock(kind)).make_parser().roles()
    parser = ArgumentParser(None)
    add_common_flags(parser)
    add_video_flags(parser)
    return parser.roles()
