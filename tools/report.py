"""One self-contained page about some runs: scores beside their baselines, curves, samples and where they came from.

bash run.sh report            the runs in $OUTPUT_DIR
bash run.sh report A B        compare runs, or folders of runs
"""

import base64
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

from support import flags
from support.errors import InputError, require, run_main
from support.files import make_folder, read_json, write_text
from support.logs import read_metrics
from support.released.formats import KINDS

# A score's baselines are the keys that add one of these to its name.
BASELINES = (
    "mean_image",
    "mean",
    "downsampled",
    "copy",
    "copy_codec",
    "shuffled_actions",
    "linear",
    "ballistic",
    "random",
    "no_trm",
    "untrained",
)
LOWER_IS_BETTER = ("error_px", "latent_mse", "state_mse", "reward_mse", "success_brier")
COLOURS = ("#2a6fdb", "#de6e3c", "#2f9e6e", "#9b59b6", "#c9a227", "#d1495b")
STYLE = """:root{color-scheme:light dark;font:15px/1.5 system-ui,sans-serif}
body{max-width:70rem;margin:2rem auto;padding:0 1rem}
table{border-collapse:collapse;margin:.5rem 0}td,th{padding:.2rem .8rem;text-align:left;border-bottom:1px solid #8884}
td:first-child{white-space:nowrap}
td{font-variant-numeric:tabular-nums;overflow-wrap:anywhere}.loses{color:#d33;font-weight:600}h2{margin-top:3rem}
.row{display:flex;flex-wrap:wrap;gap:1rem;margin:1rem 0}figure{margin:0;max-width:100%}figcaption{opacity:.7}
img,video{max-width:100%;max-height:22rem}svg{width:21rem;font-size:11px;fill:currentColor}"""


class Comparison(NamedTuple):
    score: str
    value: float | None
    baseline: str
    baseline_value: float | None

    @property
    def wins(self) -> bool:
        if self.value is None or self.baseline_value is None:
            return False
        if self.score.rpartition("/")[2] in LOWER_IS_BETTER:
            return self.value < self.baseline_value
        return self.value > self.baseline_value


@dataclass
class Result:
    folder: Path
    name: str
    summary: dict[str, Any]

    @property
    def scores(self) -> dict[str, Any]:
        return self.summary.get("eval", {})

    def samples(self) -> list[Path]:
        """The newest of each kind."""
        files = sorted(file for file in self.folder.glob("samples/[!.]*") if file.suffix in (".png", ".mp4"))
        return list({file.stem.rpartition("_")[0]: file for file in files}.values())

    def comparisons(self) -> list[Comparison]:
        comparisons = []
        for name, value in self.scores.items():
            if name == "action_accuracy":
                comparisons.append(Comparison(name, value, "chance", 0.5))
            for ending in BASELINES:
                baseline = f"{name}_{ending}"
                if baseline in self.scores:
                    comparisons.append(Comparison(name, value, baseline, self.scores[baseline]))
        return comparisons

    def verdict(self) -> str:
        comparisons = self.comparisons()
        if not comparisons:
            return "It has not been evaluated."
        losses = [f"{item.score} does not beat {item.baseline}" for item in comparisons if not item.wins]
        return f"It does not beat every baseline: {'; '.join(losses)}." if losses else "It beats every baseline."


def find_results(paths: list[str]) -> list[Result]:
    folders: list[Path] = []
    for text in paths:
        path = Path(os.path.abspath(text))
        summaries = sorted(path.glob("summary.json")) or sorted(path.glob("*/summary.json"))
        require(summaries, f"{path} holds no run that has finished or stopped: there is no summary.json in or under it")
        folders += [file.parent for file in summaries]
    above = os.path.commonpath([folder.parent for folder in folders])
    return [
        Result(folder, str(folder.relative_to(above)), read_json(folder / "summary.json"))
        for folder in dict.fromkeys(folders)
    ]


def shown(value: Any) -> str:
    if value is None:
        return "n/a"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def brief(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(heading: list[str], rows: list[list[Any]], losing: Container[int] = ()) -> str:
    html = "<table><tr>" + "".join(f"<th>{escape(cell)}" for cell in heading)
    for index, row in enumerate(rows):
        html += "<tr class=loses>" if index in losing else "<tr>"
        html += "".join(f"<td>{escape(shown(cell))}" for cell in row)
    return html + "</table>"


def side_by_side(title: str, results: list[Result], columns: list[dict[str, Any]]) -> str:
    """A table with a column for each run, and a row for each key that any of them has."""
    keys = dict.fromkeys(key for column in columns for key in column)
    rows = [[key, *(column.get(key) for column in columns)] for key in keys]
    return table([title, *(result.name for result in results)], rows)


def chart(key: str, logs: list[list[dict[str, Any]]]) -> str:
    """One curve for each run. Losses get a logarithmic axis."""
    curves = [[(row["step"], row[key]) for row in rows if row.get(key) is not None] for rows in logs]
    if max(map(len, curves)) < 2:
        return ""
    values = [value for curve in curves for _, value in curve]
    low, high = min(values), max(values)
    last_step = max(step for curve in curves for step, _ in curve)
    is_logarithmic = low > 0 and key in ("loss", "mse", "rms")
    scale = math.log if is_logarithmic else float
    span = (scale(high) - scale(low)) or 1

    drawing = '<path d="M52 8V152H334" fill="none" stroke="#888"/>'
    for curve, colour in zip(curves, itertools.cycle(COLOURS)):
        points = []
        for step, value in curve[:: len(curve) // 400 + 1]:
            x = 52 + 280 * step / last_step
            y = 150 - 140 * (scale(value) - scale(low)) / span
            points.append(f"{x:.1f},{y:.1f}")
        drawing += f'<polyline points="{" ".join(points)}" fill="none" stroke-width="1.5" stroke="{colour}"/>'
    for x, y, label in ((48, 14, brief(high)), (48, 152, brief(low)), (332, 166, f"step {last_step}")):
        drawing += f'<text x="{x}" y="{y}" text-anchor="end">{label}</text>'
    caption = f"{key} (log scale)" if is_logarithmic else key
    return figure(f'<svg viewBox="0 0 340 172" role="img">{drawing}</svg>', caption)


def charts(results: list[Result]) -> str:
    logs = [read_metrics(result.folder / "metrics.jsonl") for result in results]
    # The tokenizer's loss is divided by its own running size, so only its raw error shows progress.
    keys = [next((key for key in ("mse", "rms") if any(key in row for row in logs[0])), "loss")]
    keys += [f"eval/{item.score}" for result in results for item in result.comparisons()]
    keys += ["psnr", "frames_per_second", "windows_per_second", "tokens_per_second"]
    return "".join(chart(key, logs) for key in dict.fromkeys(keys))


def figure(content: str, caption: str) -> str:
    return f"<figure>{content}<figcaption>{escape(caption)}</figcaption></figure>"


def media(file: Path) -> str:
    raw = base64.b64encode(file.read_bytes()).decode()
    if file.suffix == ".mp4":
        return figure(f'<video controls autoplay loop muted src="data:video/mp4;base64,{raw}"></video>', file.name)
    return figure(f'<img alt="{escape(file.stem)}" src="data:image/png;base64,{raw}">', file.name)


def section(kind: str, results: list[Result]) -> str:
    """Runs of one kind of model, side by side."""
    html = f"<h2>{escape(kind)}</h2>"
    for result, colour in zip(results, itertools.cycle(COLOURS)):
        comparisons = result.comparisons()
        rows = [[*item, "beats it" if item.wins else "does not beat it"] for item in comparisons]
        losing = {index for index, item in enumerate(comparisons) if not item.wins}
        html += f'<h3><span style="color:{colour}">■</span> {escape(result.name)}</h3>'
        html += f"<p>{escape(result.verdict())}</p>"
        html += table(["score", "model", "baseline", "its score", ""], rows, losing)
        html += f"<div class=row>{''.join(map(media, result.samples()))}</div>"
    html += f"<div class=row>{charts(results)}</div>"
    facts = [{key: value for key, value in result.summary.items() if key not in ("eval", "kind")} for result in results]
    html += side_by_side("run", results, facts)
    html += "<details open>" if len(results) > 1 else "<details>"
    html += "<summary>Every score</summary>"
    html += side_by_side("score", results, [result.scores for result in results])
    return html + "</details>"


def page(results: list[Result]) -> str:
    by_kind = defaultdict(list)
    for result in results:
        kind = str(result.summary.get("kind"))
        by_kind[KINDS.get(kind, kind)].append(result)
    html = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>flatworld report</title><style>{STYLE}</style>'
    html += "<h1>flatworld report</h1><p>Scores are on held-out episodes. Errors are better low, and the rest high.</p>"
    html += "".join(section(kind, group) for kind, group in by_kind.items())
    return html + "</html>"


def print_result(result: Result) -> None:
    print(f"\n{result.name} ({result.summary.get('status')} at step {result.summary.get('step')}). {result.verdict()}")
    for item in result.comparisons():
        print(f"  {item.score:<16} {shown(item.value):>7}   beside {shown(item.baseline_value):>7}  {item.baseline}")
    for file in result.samples():
        print(f"  {file}")


def main() -> None:
    parser = flags.ArgumentParser(__doc__, "run.sh report")
    parser.add_argument("runs", nargs="*", help="runs' folders, or folders above them")
    parser.add_argument("--to", type=flags.path, help="the page to write; by default $OUTPUT_DIR/report.html")
    args = parser.parse_args()
    results = find_results(args.runs or [str(flags.output_dir())])
    for result in results:
        print_result(result)
    file = Path(args.to or flags.output_dir() / "report.html")
    make_folder(file.parent, "--to")
    try:
        write_text(file, page(results))
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from error
    print(f"\nreport: {file}")


if __name__ == "__main__":
    run_main(main)
