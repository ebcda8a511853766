"""`flags.Flags` and `flags.Parser`, which declared flags with `flag`, `section` and `alias`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from support import flags, ranks
from support.flags import Preset


class Args(flags.Args):
    __slots__ = ("typed", "fixed", "network", "script")
    typed: set[str]  # `given` also held the flags that --eval_only took from the checkpoint
    fixed: set[str]
    network: set[str]
    script: Path


class Parser(flags.ArgumentParser):
    def __init__(self, description: str | None, prog: str | None = None) -> None:
        super().__init__(description, prog)
        self.values: dict[str, Any] = {}  # defaults, by flag
        self.fixed: set[str] = set()
        self.network: set[str] = set()
        self.conflict_handler = "resolve"  # a copy may have a flag of its own that we have since added
        self.section("settings")

    def section(self, title: str) -> None:
        self.group = self.add_argument_group(title)

    def flag(
        self,
        names: str,
        default: Any,
        text: str,
        *,
        low: float = 0,
        high: float = math.inf,
        fixed: bool = False,
        **options: Any,
    ) -> None:
        name = names.split()[0]
        kind = options.pop("type", type(default.tiny if isinstance(default, Preset) else default))
        if kind is bool:
            options = {"action": flags.Switch}
        elif kind in (int, float):
            options["type"] = flags.number(kind, low, high)
        elif kind not in (list, type(None)):
            options["type"] = kind
        spellings = [f"--{alias}" for alias in names.split()]
        self.group.add_argument(*spellings, help=text.replace("%", "%%"), **options)
        self.values[name] = default
        if self.group.title == "network":
            self.network.add(name)
        if fixed:
            self.fixed.add(name)

    def alias(self, **aliases: str) -> None:
        for name, names in aliases.items():
            self.aliases |= dict.fromkeys(names.split(), name)

    def parse(self, argv: Sequence[str] | None = None) -> Args:
        self.set_defaults(**self.values)
        args = self.parse_args(argv, Args())
        args.given = set(flags.given_in(self, argv))
        args.stored = {}
        return args


def add_source_flags(parser: Parser) -> None:
    flags.add_video_flags(parser)
    parser.set_defaults(fit="crop", reader=3)  # their runs resume from the defaults


class Flags(Parser):
    def __init__(self, script: str, description: str | None, **defaults: Any) -> None:
        super().__init__(description)
        self.script = script
        flags.add_common_flags(self)
        self.values |= vars(self.parse_args([]))
        self.values |= {"eval_every": Preset(0, 2000, 5000), "save_every": Preset(500, 2000, 10000)} | defaults

    def parse(self, argv: Sequence[str] | None = None) -> Args:
        self.set_defaults(**self.values)
        # Their own code derives flags from one another, on the understanding that a resumed run starts from defaults.
        parsed = flags.parse(self, argv, self.script, None, {}, resume_flags=False)
        if parsed.cache_only:
            self.error("this trainer builds its caches as it starts, and has no --cache_only")
        args = Args(**vars(parsed))
        args.typed = parsed.given
        args.given = parsed.given | set(parsed.stored)
        args.stored = {}
        args.trainer = parsed.trainer
        args.script = parsed.trainer
        args.fixed = self.fixed
        args.network = self.network
        args.prefer(precision=ranks.default_precision(ranks.pick_device(args.device)))
        return args
