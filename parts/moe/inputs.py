"""Which encoding a run has, and which scenes it trains on and holds out."""

import json
from pathlib import Path
from typing import Any

import numpy as np

import data
from parts.moe.relative import SENTENCE, RelativeEncoding
from parts.moe.sequences import NumericEncoding, SceneEncoding, TextEncoding
from sources import Scene
from support import ranks
from support.checkpoints import Checkpoint
from support.errors import InputError, first_line, import_extra, require
from support.flags import Args
from support.logger import say
from support.storage.files import read_json

Encoding = RelativeEncoding | SceneEncoding


def open_encoding(args: Args, saved: Checkpoint | None, caches: list[Any]) -> tuple[Encoding, str]:
    """The encoding, and for text its tokenizer's definition, which travels in the checkpoint."""
    if args.tokenizer == "relative":
        return RelativeEncoding(), ""
    if args.tokenizer == "numeric":
        return NumericEncoding(), ""
    import_extra("tokenizers")
    rereads_file = args.tokenizer != "bpe" and not args.eval_only  # so that a changed file is noticed
    if saved and saved.args["tokenizer"] == args.tokenizer and not rereads_file:
        definition = saved.extra["vocabulary"]
    elif args.tokenizer == "bpe":
        definition = ranks.on_first(lambda: TextEncoding.train(example_scenes(caches, args), args.vocab))
    else:
        definition = json.dumps(read_json(Path(args.tokenizer)))
    try:
        encoding = TextEncoding(definition)
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(f"--tokenizer {args.tokenizer} is not a tokenizer.json: {first_line(error)}") from error
    require(encoding.size <= args.vocab, f"--tokenizer has {encoding.size} entries: give --vocab {encoding.size}")
    return encoding, definition


def has_held_out_type(caches: list[Any], args: Args) -> np.ndarray:
    unseen = np.array([kind in args.holdout_types for cache in caches for kind in cache.kinds])
    require(not unseen.all(), "every scene has one of the --holdout_types: give that flag alone, to hold none out")
    return unseen


def example_scenes(caches: list[Any], args: Args) -> list[Scene]:
    """About 500 of the training scenes, for a text tokenizer to learn from."""
    held_out = has_held_out_type(caches, args) | np.concatenate([cache.held_out() for cache in caches])
    trained_on = data.whole_episodes(caches)[~held_out]
    return [caches[dataset].scene(index) for dataset, index, _, _ in data.thinned(trained_on, 500)]


def choose_windows(caches: list[Any], encoding: Encoding, args: Args) -> tuple[data.Windows, ...]:
    """Windows to train on, held-out ones, and those of held-out types, from the scenes that fit the context."""
    everything = data.whole_episodes(caches)
    unseen = has_held_out_type(caches, args)
    if isinstance(encoding, RelativeEncoding):  # no scene has to be read for that
        needed = np.full(len(everything), SENTENCE)
    else:
        needed = np.array([sum(encoding.cost(caches[dataset].scene(index))) for dataset, index, _, _ in everything])
    fits = needed <= args.seq_len
    require((fits & ~unseen).any(), f"no scene fits the context: the smallest needs --seq_len {needed[~unseen].min()}")
    if not fits.all():
        say(f"{(~fits).sum()} of {len(fits)} scenes are too large for the context; all fit --seq_len {needed.max()}")
    train, val = data.split(caches, 2, fits & ~unseen)
    return train, val, data.Windows(caches, everything[fits & unseen], 2)
