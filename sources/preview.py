"""`python data.py check --preview`: a few episodes as a model gets them, the episodes' lengths, the actions' ranges."""

import re
from argparse import Namespace
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sources.align import align
from sources.base import Source
from sources.caches.episodes import stride_of
from sources.findings import describe_lengths
from sources.frames import fit
from support.errors import InputError, printable, raise_if_passing

EPISODES = 4
FRAMES = 8  # of each
WIDTH = 1100  # px, of the whole picture
MARGIN = 20
LINE = 22  # px, from one line of text to the next
INK = (30, 30, 30)
GREY = (190, 190, 190)
BLUE = (50, 110, 200)
FONT = ImageFont.load_default(15)


def blank(height: int) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGB", (WIDTH, height), "white")
    return image, ImageDraw.Draw(image)


def write(pen: ImageDraw.ImageDraw, x: float, y: float, text: str, anchor: str = "la") -> None:
    pen.text((x, y), printable(text).replace("\n", " "), INK, FONT, anchor)


def heading(text: str) -> Image.Image:
    image, pen = blank(LINE + 10)
    write(pen, MARGIN, 10, text)
    return image


def strips(source: Source, index: int, held_out: list[str], args: Namespace) -> list[Image.Image]:
    """A row for each camera, from the first kept frame to the last, with each pixel that the model gets enlarged."""
    aligned = align(source, index, args.max_trim)
    kept = aligned.kept_rows(stride_of(source, args), source.has_clocks and not args.frame_stride)
    rows = sorted({kept[round(place)] for place in np.linspace(0, len(kept) - 1, FRAMES)})
    name = source.label(index) + (" (held out)" if source.label(index) in held_out else "")
    parts = [heading(f"{name}: {aligned.length} frames, of which {len(kept)} are kept.  {aligned.episode.instruction}")]
    width = (WIDTH - 2 * MARGIN) // FRAMES - 4
    height = max(1, min(3 * width, round(width * args.height / args.width)))
    for camera, frames in zip(aligned.views, zip(*aligned.frames(rows))):
        image, pen = blank(height + LINE)
        for place, (row, frame) in enumerate(zip(rows, frames)):
            tile = Image.fromarray(fit(frame, args.height, args.width, args.fit).transpose(1, 2, 0))
            left = MARGIN + place * (width + 4)
            image.paste(tile.resize((width, height), Image.Resampling.NEAREST), (left, 0))
            write(pen, left, height + 2, str(row) if place else re.split("[./]", camera)[-1][-16:])
        parts.append(image)
    return parts


def histogram(lengths: list[int]) -> Image.Image:
    counts, edges = np.histogram(lengths, 40, (min(lengths), max(lengths) + 1))
    image, pen = blank(80 + LINE)
    step = (WIDTH - 2 * MARGIN) / len(counts)
    for place in np.flatnonzero(counts):
        left = MARGIN + place * step
        pen.rectangle((left, 78 - 60 * counts[place] / counts.max(), left + step - 2, 80), BLUE)
        write(pen, left + step / 2, 76 - 60 * counts[place] / counts.max(), str(counts[place]), "mb")
    pen.line((MARGIN, 80, WIDTH - MARGIN, 80), GREY)
    write(pen, MARGIN, 82, f"{edges[0]:g}")
    write(pen, WIDTH - MARGIN, 82, f"{edges[-1]:g}", "ra")
    return image


def range_bars(ranges: list[list[Any]]) -> Image.Image:
    """All on one axis, with zero marked."""
    image, pen = blank(LINE * len(ranges) + MARGIN)
    least = min(0, *(low for _, low, _ in ranges))
    greatest = max(least + 1e-9, 0, *(high for _, _, high in ranges))

    def x_of(value: float) -> float:
        return 500 + (WIDTH - MARGIN - 502) * (value - least) / (greatest - least)

    pen.line((x_of(0), 0, x_of(0), LINE * len(ranges)), GREY)
    for place, (name, low, high) in enumerate(ranges):
        top = place * LINE
        write(pen, MARGIN, top + 2, name[-32:])
        write(pen, 480, top + 2, f"always {low:.4g}" if low == high else f"{low:.4g} to {high:.4g}", "ra")
        pen.rectangle((x_of(low), top + 6, x_of(high) + 1, top + LINE - 6), BLUE)
    return image


def preview(source: Source, findings: dict[str, Any], args: Namespace) -> list[Image.Image]:
    """The parts of the picture, from top to bottom."""
    size = f"{args.width} x {args.height} px by --fit {args.fit}"
    parts = [
        heading(f"{source.name}: {findings['episodes']} episodes at {source.fps:g} frames a second, shown at {size}")
    ]
    indices = range(len(source.names))[: args.max_episodes or None]
    skipped = {reason.partition(": ")[0] for reason in findings["skipped"]}
    usable = [index for index in indices if source.label(index) not in skipped]
    for place in sorted({round(place) for place in np.linspace(0, len(usable) - 1, EPISODES)}):
        try:
            parts += strips(source, usable[place], findings["held_out"], args)
        except InputError as error:
            raise_if_passing(error)  # anything else, the findings have named
    parts += [
        heading(f"Episodes by their frames: {describe_lengths(findings['lengths'])}"),
        histogram(findings["lengths"]),
    ]
    if "action_ranges" in findings:
        way = f", with --actions_lead {findings['actions_lead'].split()[0]}" if "actions_lead" in findings else ""
        parts += [heading(f"Actions{way}"), range_bars(findings["action_ranges"][:256])]
    return parts
