"""The frozen models of a run, its codec and its text encoder, and the flags that follow from them."""

import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import data
from sources import Source
from support import checkpoints, flags, ranks
from support.checkpoints import Checkpoint
from support.errors import require
from support.flags import Args, Switch, integer
from support.frozen import codecs, text
from support.logger import say
from support.run import Run
from support.storage import scripts


def add_frozen_model_flags(parser: flags.ArgumentParser) -> None:
    group = parser.add_argument_group("frozen models", "Each is a local path, or a name on the Hugging Face hub.")
    group.add_argument("--text_encoder", type=flags.folder_or_name, help="CLIP, T5 or umT5; else words are learned")
    group.add_argument("--svd_model_path", type=flags.folder_or_name, help="fine-tune SVD, with the published settings")
    group.add_argument("--action_stats", type=flags.path, help="the published stat.json, not the data's percentiles")

    group = parser.add_argument_group("locations")
    group.add_argument("--vae", type=flags.codec, help="the codec; by default tokenizer/best.pt beside --out")

    group = parser.add_argument_group("dataset")
    group.add_argument("--stored_latents", action=Switch, help="train on the dataset's own latents; --vae only decodes")
    group.add_argument("--height", type=integer(1, 8192), help="height of a VAE's frames; a tokenizer has its own")
    group.add_argument("--width", type=integer(1, 8192), help="width of a VAE's frames")

    group = parser.add_argument_group("command")
    group.add_argument("--script", type=flags.path, help="the script of the codec's tokenizer, if it is not found")


def default_codec(args: Args) -> Path:
    """The tokenizer that was trained beside --out, or where it would be."""
    names = ["tokenizer-smoke", "tokenizer"] if args.smoke else ["tokenizer"]
    files = [Path(args.out).parent / name / "best.pt" for name in names]
    return next((file for file in files if file.is_file()), files[0])


def inherited(kind: str, args: Args) -> dict[str, Any]:
    """What --init, --svd_model_path and the codec decide, unless the command says otherwise."""
    values: dict[str, Any] = {"height": 192, "width": 320} if args.stored_latents else {}
    brought = [*args.with_role("network"), "stored_latents", "height", "width", "fit", "text_encoder"]
    start = flags.of_init(args, kind, brought)
    init = checkpoints.peek(Path(args.init)) if start else None
    if init and init.extra["codec"]["identity"] != codecs.Codec.identity:
        values["vae"] = args.init  # a world model's checkpoint holds its codec, or its name
    if init and "kalman" in init.args["legacy"]:  # its weights fit no other design
        start["legacy"] = {"kalman": True}
    if args.svd_model_path:
        if not os.path.isdir(args.svd_model_path) or os.path.isdir(f"{args.svd_model_path}/vae"):
            values["vae"] = args.svd_model_path
        if args.text_cond:
            values["text_encoder"] = "openai/clip-vit-base-patch32"
        if not ranks.is_laptop(args.device):
            values["precision"] = "fp16"
        return values | start

    # A tokenizer is shown frames as it was trained on them, and on the same data what it has not seen stays held out.
    theirs = codecs.tokenizer_flags(Path(args.vae or values.get("vae") or default_codec(args)))
    values["backbone"] = "mlp" if theirs.get("arch") == "points" and not args.stored_latents else "dit"
    for name in ["fit", "bgr", "held_out"] if theirs.get("data") == args.data else ["fit"]:
        if name in theirs and not args.stored:
            values[name] = theirs[name]
            if name in args.given and theirs[name] != getattr(args, name):
                say(f"WARNING: the codec has --{name} {theirs[name]}, and this run {getattr(args, name)}")
    return values | start | {name: theirs[name] for name in ("height", "width") if name in theirs}


def choose_codec(args: Args, sources: list[Source]) -> None:
    """Without --vae: the tokenizer that was trained beside --out, or else the latents that come with the data."""
    if args.vae or args.stored_latents or args.stored:  # a run that resumes has its own
        return
    file = default_codec(args)
    if file.is_file():
        args.vae = str(file)
        return
    command = ["python", "train_tokenizer.py", "--data", *args.data, "--out", str(file.parent)]
    if args.smoke:
        command.append("--smoke")
    have_latents = all(source.has_latents for source in sources)
    require(have_latents, f"there is no codec at {file}. Give --vae, or make it: {shlex.join(command)}")
    say(f"there is no {file} and no --vae, so this trains on the dataset's own latents, and makes no video")
    args.stored_latents = True


def open_codec(args: Args, run: Run) -> codecs.Codec:
    """A run that resumes must have the one that it began with."""
    saved = run.saved
    device = run.device
    size = args.height, args.width
    with scripts.preferring(args.script):
        if saved and args.vae in (None, saved.args["vae"]):
            args.vae = saved.args["vae"]
            codec = codecs.codec_from(saved.extra["codec"], device, came_in=saved.path)
            if codecs.has_moved_on(saved.extra["codec"], args.vae):
                say(f"{args.vae} has changed. This run keeps the codec that it began with; a new --out takes that one")
        elif args.vae:
            codec = codecs.load_codec(args.vae, size, device)
            theirs = codecs.tokenizer_flags(Path(args.vae)).get("preset", args.preset)
            if theirs != args.preset:
                say(f"WARNING: this run is {args.preset}, and its codec, {args.vae}, is {theirs}, at {codec.size} px")
        else:
            codec = codecs.Codec()
    size_was_typed = bool({"height", "width"} & args.given) and "config" not in args.given
    if size_was_typed and codec.decodes:
        require(codec.size == size, f"--height and --width must be the codec's {codec.size}")
    codec.stored = args.stored_latents
    codec.chunk = args.decode_chunk_size or codec.chunk
    run.identity.record("codec", codec.identity, "leave out --vae")
    if saved:
        codec.check_against(saved.extra["codec"])
    return codec


@dataclass
class Text:
    """A frozen text encoder, which may be large, so that few ranks load it. With a width of 0, words are hashed."""

    load: Callable[[], text.TextEncoder]
    identity: str = "none"
    width: int = 0

    def cached(self, caches: Sequence[Any], args: Args) -> Callable[[str], np.ndarray]:
        """What gives the vector of any of these caches' instructions. The encoder is not kept."""
        if not self.width:
            return text.hashed_words
        instructions = [instruction for cache in caches for instruction in cache.index["instruction"]]
        vectors = data.TextCache(instructions, self.identity, args, self.load).prepare()
        del self.load
        return vectors


def open_text_encoder(args: Args, run: Run, before: Checkpoint | None) -> Text:
    stored = before.identity.get("text encoder", "") if before else ""
    opened = Text(cache(partial(text.TextEncoder, args.text_encoder, run.device, stored)))
    if args.text_encoder and args.text_cond:
        opened.identity, opened.width = ranks.on_first(lambda: (opened.load().identity, opened.load().width))
    run.identity.record("text encoder", opened.identity)
    return opened
