"""Which charts some runs of one kind get: training, held-out scores, and how those fall with the horizon."""

import csv
from collections import defaultdict
from typing import Any

from support.margins import BASELINES
from support.storage.files import without_paths
from tools.report.charts import Point, Series, chart
from tools.report.glossary import BASELINE_NAMES, score_of
from tools.report.runs import Run, main_key


def points_in(rows: list[dict[str, Any]], key: str, factor: float = 1) -> list[Point]:
    return [(row["step"], factor * row[key]) for row in rows if isinstance(row.get(key), (int, float))]


def label(runs: list[Run], run: Run, what: str) -> str:
    return what if len(runs) == 1 else f"{run.name}: {what}"


def over_steps(runs: list[Run], key: str, meaning: str) -> str:
    """In training, if it is logged there, and held out, with the baselines of the first run that has them."""
    score = score_of(key)
    factor = 100 if score.unit == "%" else 1
    series = []
    for colour, run in enumerate(runs):
        series.append(Series(label(runs, run, "training"), points_in(run.rows, key, factor), colour))
        series.append(Series(label(runs, run, "held out"), points_in(run.rows, f"eval/{key}", factor), colour, "dots"))
    first = next((run for run in runs if key in run.scores), runs[0])
    last_step = max(run.step for run in runs)
    for ending in BASELINES:
        if points := points_in(first.rows, f"eval/{key}_{ending}", factor):  # level, out to both sides of the chart
            points = [(0, points[0][1]), *points, (last_step, points[-1][1])]
            series.append(Series(BASELINE_NAMES[ending], points, -1, "dashed"))
    gaps = sum(row.get(key, 0) is None for run in runs for row in run.rows)
    meaning += f" {gaps} values that are not finite are left out." if gaps else ""
    return chart(f"{score.title} over training", meaning, "step", score.unit or key, series, key == "loss")


def by_horizon(runs: list[Run]) -> str:
    key = "psnr" if main_key(runs) == "dino" else main_key(runs)

    def points_of(run: Run, name: str) -> list[Point]:
        parts = [(own.split("/"), value) for own, value in run.scores.items() if own.startswith("horizon/")]
        return sorted((int(own[1]), value) for own, value in parts if own[2] == name and value is not None)

    series = [Series(label(runs, run, "the model"), points_of(run, key), colour) for colour, run in enumerate(runs)]
    first = next((run for run in runs if points_of(run, key)), runs[0])
    series += [
        Series(BASELINE_NAMES[ending], points_of(first, f"{key}_{ending}"), -1, "dashed") for ending in BASELINES
    ]
    score = score_of(key)
    meaning = f"On held-out episodes, as the model goes on from its own frames. {score.direction}"
    return chart(f"{score.title} by horizon", meaning, "frames ahead", score.unit or key, series)


def whole_replays(runs: list[Run]) -> str:
    """From what `run.sh evaluate` wrote, a chart for each dataset."""
    charts: dict[str, list[Series]] = defaultdict(list)
    copies = {}
    for colour, run in enumerate(runs):
        file = run.folder / "replay/horizons.csv"
        rows = list(csv.DictReader(file.read_text(errors="replace").splitlines())) if file.exists() else []
        for dataset in dict.fromkeys(row["dataset"] for row in rows):
            own = [row for row in rows if row["dataset"] == dataset]
            ours, copies[dataset] = (
                [(float(row["frames"]), float(row[key])) for row in own] for key in ("psnr", "psnr_copy")
            )
            weights = f"step {own[0]['step']}" if "step" in own[0] else "an unknown step"
            charts[dataset].append(Series(label(runs, run, f"the model at {weights}"), ours, colour))
    meaning = "Every held-out episode from its first frame alone, to its end. Higher is better."
    return "".join(
        chart(
            f"PSNR in whole replays of {without_paths(dataset)}",
            meaning,
            "frames ahead",
            "dB",
            [*series, Series(BASELINE_NAMES["copy"], copies[dataset], -1, "dashed")],
        )
        for dataset, series in charts.items()
    )


def speed(runs: list[Run]) -> str:
    key = next((key for run in runs for row in run.rows for key in row if key.endswith("_per_second")), "")
    series = [Series(label(runs, run, "training"), points_in(run.rows, key), colour) for colour, run in enumerate(runs)]
    return chart(
        "Speed", "Without evaluations and saves. Higher is better.", "step", key.replace("_per_", " a "), series
    )


def charts_of(runs: list[Run]) -> str:
    key = main_key(runs) or next(iter(runs[0].model.headlines), "")
    keys = [key, "psnr"] if key == "dino" else [key]  # DINO is scored only at the end, and PSNR chooses best.pt
    charts = [over_steps(runs, key, f"{score_of(key).meaning} {score_of(key).direction}") for key in keys]
    charts += [by_horizon(runs), whole_replays(runs)]
    if runs[0].kind != "tokenizer" and key != "loss":  # its loss is divided by its own running size
        charts.append(over_steps(runs, "loss", "What training minimises. Lower is better."))
    return "".join([*charts, speed(runs)])
