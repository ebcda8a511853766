"""Whether a checkpoint fits this run. A new run never overwrites an old one: what cannot change is refused by name."""

from collections.abc import Collection, Sequence
from typing import Any, NoReturn

from torch import Tensor, nn

from support import checkpoints
from support.checkpoints import Checkpoint
from support.errors import InputError, require
from support.flags import Args
from support.logs import say

# The common flags that decide what is trained on, and how.
FIXED_FLAGS = ("seed", "optimizer", "max_episodes", "cameras", "action_keys", "frame_stride", "fit")
UNREMARKABLE = ("out", "resume", "config", "eval_only", "cache_only")


def refuse(args: Args, change: str) -> NoReturn:
    raise InputError(
        f"the checkpoint does not fit this run: {change}. To start a new run, give another --out than "
        f"{args.out}; to continue the old one, give --config with its config.json."
    )


def check_flags(
    saved: Checkpoint, args: Args, kind: str | None, network_flags: Collection[str], data_flags: Collection[str] = ()
) -> None:
    """The network's flags can never change, and the data's only for an evaluation. Other changes are printed."""
    if kind not in (None, saved.kind):
        refuse(args, f"it holds a {saved.kind} model, and this script trains a {kind} model")
    now = vars(args)
    changes = {
        name: f"--{name} was {before}, now {now[name]}"
        for name, before in saved.args.items()
        if name in now and now[name] != before
    }
    fixed = set(network_flags)
    if not args.eval_only:
        fixed.update(FIXED_FLAGS, data_flags)
        if args.init:
            fixed.add("init")
    refused = [change for name, change in changes.items() if name in fixed]
    if refused:
        refuse(args, "; ".join(refused))
    if args.cache_only:
        return  # training follows, and says the rest

    for name, change in sorted(changes.items()):
        if name not in UNREMARKABLE and (now[name] or name in args.given):
            say(f"changed: {change}")
    kept = [f"--{name} {now[name]}" for name, default in args.stored.items() if now[name] != default]
    if kept and not args.eval_only:
        say(f"kept from the checkpoint, where the default differs: {', '.join(kept)}")
    if saved.script and saved.script.name not in ("", args.trainer.name):
        say(f"changed: the script was {saved.script.name}, now {args.trainer.name}")
    if saved.script and saved.script.text != args.trainer.read_text(encoding="utf-8"):
        say(f"changed: the text of {args.trainer.name}")
    say(f"{'evaluating' if args.eval_only else 'resuming from'} {saved.path}, step {saved.step}")


class Identity:
    """What a run depends on beside its flags: datasets and frozen models. A resumed run must have the same ones."""

    DATA = ("dataset", "dataset's contents")  # which an evaluation, or --init, may change

    def __init__(self, saved: Checkpoint | None, args: Args) -> None:
        self.args = args
        self.before = saved.identity if saved else {}
        self.facts: dict[str, str] = {}

    def record(self, name: str, value: str) -> None:
        before = self.before.get(name, value)
        if before != value and not (self.args.eval_only and name in self.DATA):
            refuse(self.args, f"the {name} was {before}, now {value}")
        self.facts[name] = value

    def record_sources(self, sources: Sequence[Any]) -> None:
        self.record("dataset", ", ".join(source.identity for source in sources))

    def record_caches(self, caches: Sequence[Any]) -> None:
        self.record("dataset's contents", " ".join(cache.contents for cache in caches))


def initial_weights(args: Args, kind: str, network_flags: Collection[str], identity: Identity) -> dict[str, Tensor]:
    """The weights in --init, which must come from the same network and the same frozen models."""
    saved = checkpoints.load(args.init, kind)
    for name in sorted(set(network_flags) & set(saved.args)):
        theirs = saved.args[name]
        ours = getattr(args, name)
        require(theirs == ours, f"{args.init} does not fit: --{name} is {theirs} there and {ours} here")
    for name, ours in identity.facts.items():
        theirs = saved.identity.get(name, ours)
        fits = theirs == ours or name in Identity.DATA
        require(fits, f"{args.init} does not fit: the {name} is {theirs} there and {ours} here")
    return saved.model


def initialize(
    model: nn.Module,
    args: Args,
    kind: str,
    network_flags: Collection[str],
    identity: Identity,
    data_shaped: tuple[str, ...] = (),
    published: dict[str, Tensor] | None = None,
) -> None:
    """Start from --init, or from the `published` weights that were read from it in another project's format.

    Tensors whose names start with `data_shaped` are skipped if this run's data give them another shape.
    """
    weights = published or initial_weights(args, kind, network_flags, identity)
    skipped = checkpoints.load_weights(model, weights, args.init, data_shaped)
    say(f"weights from {args.init}")
    if skipped:
        say(f"skipped, as the data differ: {', '.join(skipped)}")
