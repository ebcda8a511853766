"""One self-contained page about some runs: scores beside their baselines, curves, samples and where they came from.

bash run.sh report            the runs in $OUTPUT_DIR
bash run.sh report A B        compare runs, or folders of runs
"""

import base64
import math
import os
from collections import defaultdict
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from support import flags
from support.errors import InputError, require, run_main
from support.files import make_folder, read_json, write_text
from support.logs import read_metrics

# A score's baselines are the keys that add one of these to its name.
BASELINES = "mean_image downsampled copy copy_codec shuffled_actions linear ballistic random no_trm untrained"
LOWER_IS_BETTER = ("error_px", "latent_mse")
COLOURS = ("#2a6fdb", "#de6e3c", "#2f9e6e", "#9b59b6", "#c9a227", "#d1495b")
STYLE = """:root{color-scheme:light dark;font:15px/1.5 system-ui,sans-serif}
body{max-width:70rem;margin:2rem auto;padding:0 1rem}
table{border-collapse:collapse;margin:.5rem 0}td,th{padding:.2rem .8rem;text-align:left;border-bottom:1px solid #8884}
td:first-child{white-space:nowrap}
td{font-variant-numeric:tabular-nums;overflow-wrap:anywhere}.loses{color:#d33;font-weight:600}h2{margin-top:3rem}
.row{display:flex;flex-wrap:wrap;gap:1rem;margin:1rem 0}figure{margin:0;max-width:100%}figcaption{opacity:.7}
img,video{max-width:100%;max-height:22rem}svg{width:21rem;font-size:11px;fill:currentColor}"""


@dataclass
class Result:
    folder: Path
    name: str
    summary: dict[str, Any]

    def samples(self) -> list[Path]:
        """The newest of each kind."""
        files = sorted(file for file in self.folder.glob("samples/[!.]*") if file.suffix in (".png", ".mp4"))
        return list({file.stem.rpartition("_")[0]: file for file in files}.values())

    def comparisons(self) -> list[tuple[str, Any, str, Any, bool]]:
        """Score, value, baseline, its value, and whether the model wins."""
        scores, rows = self.summary.get("eval", {}), []
        for name, value in scores.items():
            others = {key: scores[key] for key in (f"{name}_{end}" for end in BASELINES.split()) if key in scores}
            sign = -1 if name.endswith(LOWER_IS_BETTER) else 1
            for other, theirs in ({"chance": 0.5} if name == "action_accuracy" else others).items():
                if "_copy" not in name:
                    rows.append(
                        (name, value, other, theirs, None not in (value, theirs) and sign * (value - theirs) > 0)
                    )
        return rows


def shown(value: Any) -> str:
    return "n/a" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def brief(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def find_results(paths: list[str]) -> list[Result]:
    folders: list[Path] = []
    for path in map(Path, map(os.path.abspath, paths)):
        found = (
            [path]
            if (path / "summary.json").is_file()
            else [file.parent for file in sorted(path.glob("*/summary.json"))]
        )
        require(found, f"{path} holds no run that has finished or stopped: there is no summary.json in or under it")
        folders += found
    above = os.path.commonpath([folder.parent for folder in folders])
    return [Result(f, str(f.relative_to(above)), read_json(f / "summary.json")) for f in dict.fromkeys(folders)]


def table(rows: list[list[Any]], losing: list[bool] | None = None) -> str:
    lines = ["<tr>" + "".join(f"<th>{escape(shown(cell))}" for cell in rows[0])]
    for row, loses in zip(rows[1:], losing or [False] * len(rows)):
        lines.append(("<tr class=loses>" if loses else "<tr>") + "".join(f"<td>{escape(shown(cell))}" for cell in row))
    return f"<table>{''.join(lines)}</table>"


def chart(title: str, curves: list[list[tuple[float, float]]]) -> str:
    """Losses get a logarithmic axis."""
    points = [point for curve in curves for point in curve]
    if max(map(len, curves)) < 2:
        return ""
    low, high, last = min(y for _, y in points), max(y for _, y in points), max(x for x, _ in points)
    scale = math.log if low > 0 and title in ("loss", "mse") else float
    span, lines = (scale(high) - scale(low)) or 1, ""
    for index, curve in enumerate(curves):
        thinned = curve[:: len(curve) // 400 + 1]
        path = " ".join(
            f"{52 + 280 * x / last:.1f},{150 - 140 * (scale(y) - scale(low)) / span:.1f}" for x, y in thinned
        )
        lines += f'<polyline points="{path}" fill="none" stroke-width="1.5" stroke="{COLOURS[index % len(COLOURS)]}"/>'
    labels = ((48, 14, brief(high)), (48, 152, brief(low)), (332, 166, f"step {last}"))
    texts = "".join(f'<text x="{x}" y="{y}" text-anchor="end">{text}</text>' for x, y, text in labels)
    axes = '<path d="M52 8V152H334" fill="none" stroke="#888"/>'
    caption = escape(title) + " (log scale)" * (scale is math.log)
    drawing = f'<svg viewBox="0 0 340 172" role="img">{axes}{lines}{texts}</svg>'
    return f"<figure>{drawing}<figcaption>{caption}</figcaption></figure>"


def media(file: Path) -> str:
    raw = base64.b64encode(file.read_bytes()).decode()
    tag = f'<img alt="{escape(file.stem)}" src="data:image/png;base64,{raw}">'
    if file.suffix == ".mp4":
        tag = f'<video controls autoplay loop muted src="data:video/mp4;base64,{raw}"></video>'
    return f"<figure>{tag}<figcaption>{escape(file.name)}</figcaption></figure>"


def verdict(result: Result) -> str:
    losses = [f"{name} does not beat {other}" for name, _, other, _, wins in result.comparisons() if not wins]
    if not result.comparisons():
        return "It has not been evaluated."
    return "It does not beat every baseline: " + "; ".join(losses) + "." if losses else "It beats every baseline."


def section(kind: str, results: list[Result]) -> str:
    """Runs of one kind of model, side by side."""
    logs = [read_metrics(result.folder / "metrics.jsonl") for result in results]
    # The tokenizer's loss is divided by its own running size, so only its raw error shows progress.
    keys = ["mse" if any("mse" in row for row in logs[0]) else "loss"]
    keys += [*dict.fromkeys(f"eval/{row[0]}" for result in results for row in result.comparisons()), "psnr"]
    keys += dict.fromkeys(key for rows in logs for row in rows[:1] for key in row if key.endswith("_per_second"))
    charts = [
        chart(key, [[(r["step"], r[key]) for r in rows if r.get(key) is not None] for rows in logs]) for key in keys
    ]
    names = dict.fromkeys(name for result in results for name in result.summary.get("eval", {}))
    scores = table(
        [
            ["score", *(r.name for r in results)],
            *([n, *(r.summary.get("eval", {}).get(n) for r in results)] for n in names),
        ]
    )
    html = f"<h2>{escape(kind)}</h2>"
    for index, result in enumerate(results):
        rows, colour = result.comparisons(), COLOURS[index % len(COLOURS)]
        html += f'<h3><span style="color:{colour}">■</span> {escape(result.name)}</h3><p>{escape(verdict(result))}</p>'
        body = [[*row[:4], "beats it" if row[4] else "does not beat it"] for row in rows]
        html += table([["score", "model", "baseline", "its score", ""], *body], [not row[4] for row in rows])
        html += f"<div class=row>{''.join(map(media, result.samples()))}</div>"
    facts = dict.fromkeys(name for result in results for name in result.summary if name not in ("eval", "kind"))
    html += f"<div class=row>{''.join(charts)}</div>"
    html += table(
        [["run", *(r.name for r in results)], *([name, *(r.summary.get(name) for r in results)] for name in facts)]
    )
    return html + f"<details{' open' * (len(results) > 1)}><summary>Every score</summary>{scores}</details>"


def main() -> None:
    parser, default = flags.Parser(__doc__, "run.sh report"), os.environ.get("OUTPUT_DIR", "out")
    parser.add_argument("runs", nargs="*", help="runs' folders, or folders above them")
    parser.flag("to", os.path.join(default, "report.html"), "the page to write", type=flags.path)
    args = parser.parse()
    results, kinds, page = find_results(args.runs or [default]), defaultdict(list), Path(args.to)
    for result in results:
        kinds[str(result.summary.get("kind"))].append(result)
        print(
            f"\n{result.name} ({result.summary.get('status')} at step {result.summary.get('step')}). {verdict(result)}"
        )
        for name, value, other, theirs, _ in result.comparisons():
            print(f"  {name:<16} {shown(value):>7}   beside {shown(theirs):>7}  {other}")
        for file in result.samples():
            print(f"  {file}")
    head = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>flatworld report</title><style>{STYLE}</style>'
    intro = "<h1>flatworld report</h1><p>Scores are on held-out episodes. Errors are better low, and the rest high.</p>"
    make_folder(page.parent, "--to")
    try:
        write_text(page, head + intro + "".join(section(kind, group) for kind, group in kinds.items()) + "</html>")
    except OSError as error:
        raise InputError(f"cannot write {page}: {error.strerror}") from error
    print(f"\nreport: {page}")


if __name__ == "__main__":
    run_main(main)
