"""Whether a checkpoint fits this run. A new run never overwrites an old one: what cannot change is refused by name."""

import json
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor

from support import checkpoints
from support.checkpoints import Checkpoint
from support.errors import InputError, require
from support.flags import Args, as_words, decides_the_model
from support.legacy import datasets as legacy
from support.logger import say
from support.storage import lineage


def refuse(args: Args, change: str, remedy: str) -> NoReturn:
    raise InputError(
        f"the checkpoint does not fit this run: {change}. To start a new run, give another --out than "
        f"{args.out}; to continue the old one, {remedy}"
    )


def way_back(saved: Checkpoint, args: Args, refused: list[str]) -> str:
    """What to do about these flags. Words that are added to a command outrank its own, a config and the variables."""
    defaults = [name for name in ("preset", "smoke") if saved.args.get(name) != getattr(args, name, None)]
    names = defaults + [name for name in refused if name in args.given or not defaults]
    unsaid = [name for name in names if saved.args.get(name) in (None, [])]
    words = as_words({name: saved.args[name] for name in names if name not in unsaid})
    steps = [f"leave out --{name}" for name in unsaid]
    return " and ".join([*steps, f"add {shlex.join(words)}"] if words else steps)


def refuse_without_training(saved: Checkpoint, args: Args, changes: dict[str, str]) -> None:
    """With no step left to take, other flags would be recorded beside weights that they had no part in."""
    ends_here = {"max_steps"} if saved.step == args.max_steps else set()
    listed = [change for name, change in changes.items() if name not in ends_here]
    advice = (
        f"To start another, give another --out than {args.out}; to train this one further, raise --max_steps; "
        "to score it with other flags, add --eval_only."
    )
    require(
        not listed,
        f"this run is done, at step {saved.step}, so these would train nothing: {'; '.join(listed)}. {advice}",
    )
    if not args.cache_only:
        say(f"this run is done, at step {saved.step}. {advice}")


def check_flags(
    saved: Checkpoint, args: Args, kind: str, network_flags: Collection[str] = (), data_flags: Collection[str] = ()
) -> None:
    """The network's flags can never change, and the dataset's only for an evaluation. Other changes are printed.

    `network_flags` and `data_flags` are any that were declared outside the groups of those roles.
    """
    if kind != saved.kind:
        script = (saved.script and saved.script.name) or f"train_{saved.kind}.py"
        refuse(args, f"it holds a {saved.kind} model, and this script trains a {kind} model", f"run {script}")
    now = vars(args)
    changes = {
        name: f"--{name} was {before}, now {now[name]}"
        for name, before in saved.args.items()
        if name in now and now[name] != before and args.roles.get(name) != "records"
    }
    fixed = {*args.with_role("network"), *network_flags}
    if not args.eval_only:
        fixed.update(args.with_role("dataset", "start"), data_flags)
        if args.init:
            fixed.add("init")
    refused = [name for name in changes if name in fixed]
    if refused:
        refuse(args, "; ".join(changes[name] for name in refused), way_back(saved, args, refused))
    of_note = {name for name in args.given if decides_the_model(name, args.roles)}
    of_note.discard("data")  # whether the data have only moved, Identity finds out
    asked_for = {name: change for name, change in changes.items() if name in of_note}
    if saved.step >= args.max_steps and not args.eval_only:
        refuse_without_training(saved, args, asked_for)
    if args.cache_only:
        return  # training follows, and says the rest

    if saved.step and not args.eval_only:
        saved.progress.changes += [f"after step {saved.step}, {change}" for change in asked_for.values()]
    if asked_for.keys() - set(args.with_role("optimization", "machine", "command")):
        saved.progress.best = None  # the scores before and after may not compare
    for name, change in sorted(changes.items()):
        if args.roles.get(name) != "command" and (now[name] or name in args.given):
            say(f"changed: {change}")
    differing = [name for name, default in args.stored.items() if now[name] != default]
    kept = [f"--{name} {now[name]}" for name in differing if args.roles.get(name) != "records"]
    if kept and not args.eval_only:
        say(f"kept from the checkpoint, where the default differs: {', '.join(kept)}")
    if saved.script and saved.script.name not in ("", args.trainer.name):
        say(f"changed: the script was {saved.script.name}, now {args.trainer.name}")
    if saved.script and saved.script.text != args.trainer.read_text(encoding="utf-8"):
        say(f"changed: the text of {args.trainer.name}")
    say(f"{'evaluating' if args.eval_only else 'resuming from'} {saved.path}, step {saved.step}")


def formats_in(identities: str) -> list[str]:
    return [identity.partition(" ")[0] for identity in identities.split(", ")]


def known_names(saved: Checkpoint) -> list[dict[str, Any]]:
    """The cameras and joints of a run's datasets, in the order in which its model takes them."""
    return json.loads(saved.identity.get("names", "[]"))


class Identity:
    """What a run depends on beside its flags: datasets and frozen models. A resumed run must have the same ones."""

    DATA = ("dataset", "dataset's contents", "episodes", "reader", "names")  # an evaluation or --init may change them

    def __init__(self, saved: Checkpoint | None, args: Args) -> None:
        self.args = args
        self.before = saved.identity if saved else {}
        self.progress = saved.progress if saved else checkpoints.Progress()
        self.facts: dict[str, str] = {}
        start = saved or (checkpoints.peek(Path(args.init)) if getattr(args, "init", None) else None)
        self.names = known_names(start) if start else []

    def record(self, name: str, value: str, remedy: str = "") -> None:
        before = self.before.get(name, value)
        if before != value and name in self.DATA:
            self.data_changed(f"the {name} was {before}, now {value}")
        elif before != value:
            remedy = remedy or f"give it the {name} that it was trained with"
            refuse(self.args, f"the {name} was {before}, now {value}", remedy)
        self.facts[name] = value

    def data_changed(self, change: str) -> None:
        if not (self.args.eval_only or getattr(self.args, "accept_data_changes", False)):
            raise InputError(
                f"the checkpoint does not fit this run: {change}. To continue on the data as they are now, add "
                f"--accept_data_changes; to start a new run, give another --out than {self.args.out}."
            )
        self.progress.best = None  # it was scored on other episodes
        self.progress.changes.append(change)
        if not getattr(self.args, "cache_only", False):
            say(f"changed: {change}")

    def record_sources(self, sources: Sequence[Any]) -> None:
        """Other kinds of dataset are refused at once. Whether these are the same, `record_caches` knows better."""
        now = ", ".join(source.identity for source in sources)
        before = self.before.get("dataset", now)
        can_wait = formats_in(before) == formats_in(now) and self.before.keys() & {"episodes", "dataset's contents"}
        if sources and before != now and not can_wait:
            self.data_changed(f"the dataset was {before}, now {now}")
        self.facts["dataset"] = now
        self.match_names(sources)

    def match_names(self, sources: Sequence[Any]) -> None:
        """Give the datasets' cameras and joints one order: that of the checkpoint, of --init, or of the first of them.

        A simulator cannot change its order, so it goes first. So does a dataset with fewer cameras, since a missing
        view is always the last.
        """
        known = list(self.names)
        for source in sorted(sources, key=lambda source: (not source.code, len(source.cameras))):
            own = source.take_order(known)
            if own not in known:
                known.append(own)
        self.facts["names"] = json.dumps(known)

    def record_caches(self, caches: Sequence[Any]) -> None:
        """Compare them with the episodes that the run knows, and give them the split that it began with."""
        if "episodes" in self.before:
            for record, cache in zip(json.loads(self.before["episodes"]), caches):
                changes = lineage.compare(record, cache)
                if str(changes) and legacy.is_read_anew(self.before, cache.source):
                    say(f"{cache.source.name} is now read differently. Of its episodes, {changes}")
                elif str(changes):
                    self.data_changed(f"the dataset was changed. Of {cache.source.name}'s episodes, {changes}")
                is_another = len(changes.changed) + len(changes.added) == len(cache.names)
                cache.kept_split = {} if is_another and self.args.eval_only else changes.kept_split
            legacy.keep_own_split(self.before, caches)
        elif self.before:
            self.continue_first_release(caches)
        self.facts["episodes"] = json.dumps([lineage.record_of(cache) for cache in caches])
        self.facts["reader"] = legacy.READER

    def continue_first_release(self, caches: Sequence[Any]) -> None:
        """Version 0.1.0's runs know their data by a digest alone, and hold episodes out by their places."""
        before = self.before.get("dataset's contents")
        if before and before != " ".join(map(legacy.first_contents, caches)):
            self.data_changed("the dataset was another, in its episodes or actions, or it is now read differently")
            say("WARNING: this run did not record its split, so episodes that it was trained on may now be held out")
            return
        if before and self.before.get("dataset") != self.facts["dataset"]:
            say("changed: some of the dataset's files. Its episodes and actions are the same; this run knows no more")
        for cache in caches:
            cache.kept_split = dict(enumerate(legacy.first_split(cache)))


def initial_weights(args: Args, kind: str, network_flags: Collection[str], identity: Identity) -> dict[str, Tensor]:
    """The weights in --init, which must come from the same network and the same frozen models."""
    saved = checkpoints.load(args.init, kind)
    for name in sorted({*args.with_role("network"), *network_flags} & set(saved.args)):
        theirs = saved.args[name]
        ours = getattr(args, name)
        require(theirs == ours, f"{args.init} does not fit: --{name} is {theirs} there and {ours} here")
    for name, ours in identity.facts.items():
        theirs = saved.identity.get(name, ours)
        fits = theirs == ours or name in Identity.DATA
        if not fits and theirs.startswith("tokenizer ") and ours.startswith("tokenizer "):
            say(f"{args.init} was trained on another tokenizer. Its weights help if this one was fine-tuned from that")
            continue
        require(fits, f"{args.init} does not fit: the {name} is {theirs} there and {ours} here")
    return saved.model
