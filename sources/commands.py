"""Check a dataset, or build its caches ahead of time.

python data.py check SRC [--json]            what a dataset holds, and every episode that is skipped
python data.py check SRC --preview FILE.png  and a picture of it, as a model gets it
python data.py frames SRC                    decode it once, to memory-mapped arrays
python data.py latents SRC --vae V           encode it with a frozen codec
python data.py text SRC --text_encoder T     encode its instructions
python data.py caches [--remove]             list the caches, and remove those that are no longer used

The trainers build what they miss, so frames, latents and text are optional.
They run alone, under torchrun, or in shards.
"""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from sources import splits
from sources.base import Source
from sources.caches.episodes import EpisodeCache
from sources.caches.scenes import SceneCache
from sources.caches.text import TextCache
from sources.caches.tidy import tidy
from sources.findings import check, print_findings, require_force, require_usable
from sources.formats.scenes import Scenes
from sources.opening import open_as_asked
from sources.preview import preview
from support import flags, ranks, video
from support.errors import InputError, require
from support.flags import Switch, integer
from support.frozen.codecs import load_codec, tokenizer_flags
from support.frozen.text import TextEncoder
from support.logger import note, say
from support.storage import scripts


def parse_args() -> Namespace:
    parser = flags.ArgumentParser(__doc__)
    parser.add_argument("command", choices=["check", "frames", "latents", "text", "caches"])
    parser.add_argument("sources", nargs="*", type=flags.source, help="paths, hf:OWNER/NAME, gym:ID or world:NAME")
    parser.add_argument("--json", action=Switch, help="check: print one JSON object for each source")
    parser.add_argument("--preview", type=flags.path, help="check: show a few episodes in this PNG file")
    parser.add_argument("--require_force", action=Switch, help="check: fail without a force or tactile column")
    parser.add_argument("--height", "--H", type=integer(1, 8192), default=64, help="height of a cached frame")
    parser.add_argument("--width", "--W", type=integer(1, 8192), default=64, help="width of a cached frame")
    parser.add_argument("--vae", type=flags.codec, default="out/tokenizer/best.pt", help="latents: the codec")
    parser.add_argument("--script", type=flags.path, help="latents: the tokenizer's script, if it is not found")
    parser.add_argument("--text_encoder", type=flags.folder_or_name, help="text: CLIP, T5 or umT5, by name or folder")
    parser.add_argument("--device", default="auto", help="where frozen models run")
    parser.add_argument("--shard", type=integer(), help="build only this shard of the episodes")
    parser.add_argument("--num_shards", type=integer(1), default=ranks.size(), help="the last to end completes it")
    parser.add_argument("--remove", action=Switch, help="caches: delete those whose dataset has changed or gone")
    parser.add_argument("--unused_days", type=flags.real(), default=30.0, help="caches: and those unused for so long")
    flags.add_video_flags(parser)
    flags.add_cache_flags(parser)
    args = parser.parse_intermixed_args()
    require(bool(args.sources) != (args.command == "caches"), "`caches` takes no dataset, and the others need one")
    require(args.command != "text" or args.text_encoder, "`text` needs --text_encoder; hashed words need no cache")
    if args.preview:
        file = Path(args.preview)
        is_free = (
            args.command == "check" and file.suffix.lower() == ".png" and file.parent.is_dir() and not file.is_dir()
        )
        require(is_free, "--preview goes with `check`, and takes a .png file in a folder that exists")
    if args.command == "latents":  # as its world model will have it
        parser.set_defaults(fit=tokenizer_flags(Path(args.vae)).get("fit", "stretch"), height=160, width=192)
    return parser.parse_intermixed_args()


def check_source(source: Source, args: Namespace) -> dict[str, Any]:
    findings = check(source, args.max_episodes, args.max_trim, args.held_out)
    if args.json:
        print(json.dumps(findings))
    else:
        print_findings(source, findings)
    require_usable(source, findings, args.min_usable)
    if args.require_force:
        require_force(source)
    return findings


def check_sources(sources: list[Source], args: Namespace) -> None:
    splits.find_sides(sources)
    parts = []
    for source in sources:
        if args.preview:
            require(source.holds == "video", f"--preview shows video, and {source.name} is {source.format}")
            source.refuse_to_hold(Path(args.preview), "--preview")
        findings = check_source(source, args)
        if args.preview:
            parts += preview(source, findings, args)
    if args.preview:
        try:
            video.write_png(Path(args.preview), np.concatenate([np.asarray(part) for part in parts]))
        except OSError as error:
            raise InputError(f"cannot write --preview {args.preview}: {error.strerror}") from error
        note(f"look at {args.preview}")


def instructions(source: Source, limit: int) -> list[str]:
    texts = []
    for index in range(len(source.names))[: limit or None]:
        try:
            texts.append(source.episode(index).instruction)
        except InputError:
            continue  # the frames or latents step names it
    return texts


def choose_cache(source: Source, args: Namespace) -> EpisodeCache | SceneCache | TextCache:
    if isinstance(source, Scenes):
        require(args.command == "frames", f"{source.path} holds physics scenes, which have no {args.command}")
        return SceneCache(source, args)
    if args.command == "text":
        encoder = TextEncoder(args.text_encoder, ranks.pick_device(args.device))
        return TextCache(instructions(source, args.max_episodes), encoder.identity, args, lambda: encoder)
    if args.command == "latents":
        with scripts.preferring(args.script):
            codec = load_codec(args.vae, (args.height, args.width), ranks.pick_device(args.device))
        return EpisodeCache(source, args, codec.size, codec)
    return EpisodeCache(source, args, (args.height, args.width))


def build_cache(source: Source, args: Namespace) -> None:
    shard = ranks.rank() if args.shard is None else args.shard
    require(shard < args.num_shards, f"--shard {shard} needs --num_shards above it")
    source.refuse_to_hold(Path(args.cache), "--cache")
    cache = choose_cache(source, args)
    cache.build(shard, args.num_shards, alone=args.shard is not None)
    if cache.index and not isinstance(cache, TextCache):
        cache.prepare()  # which names what was skipped
    say(f"{cache.folder} is {'complete' if cache.index else 'waiting for its other shards'}")


def main() -> None:
    args = parse_args()
    if args.command == "caches":
        return tidy(Path(args.cache), args.unused_days, args.remove)
    ranks.follow_launcher()
    sources = [open_as_asked(path, args) for path in args.sources]
    if args.command == "check":
        return check_sources(sources, args)
    for source in sources:
        build_cache(source, args)
