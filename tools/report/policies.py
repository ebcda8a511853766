"""The page of `run.sh policy`: its table, a plot, and each start's videos, with the failures first."""

import base64
import io
import math
from html import escape
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
from PIL import Image

from parts.trials.scores import Row, cells_of, comparisons, main_score
from support import video
from support.storage.files import without_paths
from tools.report.charts import interval_chart
from tools.report.page import document, table, text

PAGE = "policies.html"


class Film(NamedTuple):
    """A video beside the page, and the picture that stands for it until it is played."""

    name: str
    poster: bytes


def film_of(file: Path, frames: np.ndarray) -> Film:
    """`frames` are an episode's last, (V, 3, H, W)."""
    poster = io.BytesIO()
    Image.fromarray(video.side_by_side(np.moveaxis(frames[None], 2, -1))[0]).save(poster, "jpeg", quality=80)
    return Film(file.name, poster.getvalue())


def verdict(row: Row, start: int, prefix: str = "") -> str:
    """Of one episode, in the model or with the prefix "true_" in the true world."""
    where = " in the true world" if prefix else ""
    if f"{prefix}success" in row:
        seconds = row[f"{prefix}seconds_by_episode"][start]
        if row[f"{prefix}success_by_episode"][start]:
            return text(f"Success{where} at {seconds:.1f} s", "good strong")
        return text(f"Failure{where} after {seconds:.1f} s", "bad strong")
    if f"{prefix}return" in row:
        return text(f"Return{where}: {row[f'{prefix}return_by_episode'][start]:.3g}", "strong")
    return ""


def figure(row: Row, name: str, start: int, films: list[Film]) -> str:
    player = text("No video: raise --videos", "faint small")
    if start < len(films):
        poster = base64.b64encode(films[start].poster).decode()
        sources = f'src="{quote(films[start].name)}" poster="data:image/jpeg;base64,{poster}"'
        player = f'<video controls muted playsinline preload="none" aria-label="{escape(name)}" {sources}></video>'
    return f"<figure>{text(name, 'small')}{player}{verdict(row, start)}{verdict(row, start, 'true_')}</figure>"


def worst_first(rows: list[Row], count: int) -> list[int]:
    score = main_score(rows)
    totals = np.sum([row[f"{score}_by_episode"] for row in rows], 0) if score else np.zeros(count)
    return np.argsort(totals, kind="stable").tolist()


def plot(rows: list[Row], names: list[str]) -> str:
    score = main_score(rows)
    if not score:
        return ""
    factor = 100 if score == "success" else 1
    bars = []
    for row, name in zip(rows, names):
        for colour, (key, label) in enumerate({score: name, f"true_{score}": "in the true world"}.items()):
            if key in row:
                ends = [end if math.isfinite(end) else row[key] for end in row[f"{key}_interval"]]
                bars.append((label, factor * ends[0], factor * row[key], factor * ends[1], colour))
    if score == "success":
        return interval_chart("Success in %, with 95% intervals", bars, span=(0, 100))
    return interval_chart("Return, with 95% intervals", bars)


def policies_page(result: dict[str, Any], films: dict[str, list[Film]]) -> str:
    """`result` is what --json holds, and `films` are by policy."""
    rows = [row for row in result["policies"] if "error" not in row]
    names = [without_paths(row["policy"]) for row in rows]
    if len(set(names)) < len(names):
        names = [row["policy"] for row in rows]
    shown = {row["policy"]: name for row, name in zip(rows, names)}
    heading, *lines = cells_of(
        [row | {"policy": shown.get(row["policy"], row["policy"])} for row in result["policies"]]
    )
    about = f"{len(result['starts'])} initial states, up to {result['frames']} frames each, with 95% intervals."
    summary = [text(warning, "verdict bad", "p") for warning in result["warnings"]]
    summary += [
        text(about, "faint small"),
        table(heading, [list(map(text, line)) for line in lines]),
        plot(rows, names),
    ]
    pairs = [pair | {side: shown[pair[side]] for side in ("better", "worse")} for pair in result.get("pairs", [])]
    summary += [text(line, "", "p") for line in comparisons(pairs)]
    if "self_test" in result:
        summary.append(text(result["self_test"]["text"], "faint small", "p"))
    parts = [f'<section class="card">{"".join(summary)}</section>', text("Initial states, worst first", "", "h2")]
    for start in worst_first(rows, len(result["starts"])):
        figures = "".join(figure(row, name, start, films.get(row["policy"], [])) for row, name in zip(rows, names))
        title = text(result["starts"][start], "", "h3")
        parts.append(f'<section class="card start">{title}<div class="rollouts">{figures}</div></section>')
    return document("flatworld policies", parts)
