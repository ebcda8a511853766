"""The frozen models of a run, its codec and its text encoder, and the flags that follow from them."""

import os
import shlex
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from sources.base import Source
from support import checkpoints, codecs, flags, ranks, scripts, text
from support.checkpoints import Checkpoint
from support.errors import require
from support.flags import Args
from support.logger import say


def default_codec(args: Args) -> Path:
    """The tokenizer that was trained beside --out, or where it would be."""
    names = ["tokenizer-smoke", "tokenizer"] if args.smoke else ["tokenizer"]
    files = [Path(args.out).parent / name / "best.pt" for name in names]
    return next((file for file in files if file.is_file()), files[0])


def inherited(kind: str, network_flags: Sequence[str], args: Args) -> dict[str, Any]:
    """What --init, --svd_model_path and the codec decide, unless the command says otherwise."""
    values: dict[str, Any] = {"height": 192, "width": 320} if args.stored_latents else {}
    start = flags.of_init(args, kind, (*network_flags, "stored_latents", "height", "width", "fit", "text_encoder"))
    init = checkpoints.peek(Path(args.init)) if start else None
    if init and init.extra["codec"]["identity"] != codecs.Codec.identity:
        values["vae"] = args.init  # a world model's checkpoint holds its codec, or its name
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


def open_codec(args: Args, saved: Checkpoint | None, device: torch.device) -> codecs.Codec:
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
    return codec


def open_text_encoder(
    args: Args, before: Checkpoint | None, device: torch.device
) -> tuple[Callable[[], text.TextEncoder], str, int]:
    """What loads the encoder, its identity, and the width of its vectors. It may be large, so few ranks load it."""
    stored = before.identity.get("text encoder", "") if before else ""
    load = cache(partial(text.TextEncoder, args.text_encoder, device, stored))
    if not (args.text_encoder and args.text_cond):
        return load, "none", 0
    return load, *ranks.on_first(lambda: (load().identity, load().width))
