"""Runs of one kind of model side by side: which is better, and how they differ. Seeds of one recipe count as one."""

import csv
import io
import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from support.files import to_json
from support.margins import student_95
from tools.reporting.glossary import MODELS, Score, score_of
from tools.reporting.runs import Run, main_key
from tools.reporting.verdicts import margins_of

DATA_FLAGS = ("data", "max_episodes", "cameras", "frame_stride", "fit", "held_out", "holdout_types", "val_data_dir")
# These baselines use no model, so they are the same wherever the same windows are scored.
FIXED_BASELINES = ("mean_image", "copy", "linear", "random")


@dataclass
class Recipe:
    """Runs that differ only in their seeds."""

    runs: list[Run]
    values: list[float]  # of the main score, one for each seed that has one

    @property
    def name(self) -> str:
        return ", ".join(run.name for run in self.runs)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)

    @property
    def variance(self) -> float:
        """Of the mean."""
        return statistics.variance(self.values) / len(self.values)

    @property
    def half_interval(self) -> float | None:
        return student_95(len(self.values) - 1) * math.sqrt(self.variance) if len(self.values) > 1 else None

    def text(self, score: Score) -> str:
        if not self.values:
            return "no score"
        if self.half_interval is None:
            return f"{score.text(self.mean)}, one seed"
        low, high = score.text(self.mean - self.half_interval), score.text(self.mean + self.half_interval)
        return f"{score.text(self.mean)} ({low} to {high}), over {len(self.values)} seeds"


def welch_half_interval(first: Recipe, second: Recipe) -> float:
    variance = first.variance + second.variance
    spread = sum(recipe.variance**2 / (len(recipe.values) - 1) for recipe in (first, second))
    return student_95(variance**2 / spread) * math.sqrt(variance) if spread else 0.0


class Comparison:
    def __init__(self, runs: list[Run]) -> None:
        self.runs = runs
        self.key = main_key(runs)
        self.score = score_of(self.key)
        groups = defaultdict(list)
        for run in runs:
            flags = sorted((name, value) for name, value in run.flags.items() if name != "seed")
            groups[to_json([flags, run.scored_step, run.status])].append(run)
        recipes = [Recipe(group, self.values_of(group)) for group in groups.values()]
        sign = 1 if self.score.lower_is_better else -1
        self.recipes = sorted(recipes, key=lambda recipe: sign * recipe.mean if recipe.values else math.inf)

    def values_of(self, runs: list[Run]) -> list[float]:
        by_seed = {run.flags.get("seed"): run.scores.get(self.key) for run in runs if run.status != "diverged"}
        return [value for value in by_seed.values() if value is not None]

    def differing_flags(self) -> dict[str, list[Any]]:
        """For each such flag, each recipe's value."""
        flags = [recipe.runs[0].flags for recipe in self.recipes]
        names = sorted({name for own in flags for name in own} - {"seed"})
        values = {name: [own.get(name) for own in flags] for name in names}
        return {name: own for name, own in values.items() if any(value != own[0] for value in own)}

    def warnings(self) -> list[str]:
        if differing := [f"--{name}" for name in self.differing_flags() if name in DATA_FLAGS]:
            return [f"The data differ ({', '.join(differing)}), so these scores do not compare."]
        scored = [run.scores for run in self.runs if run.scores]
        for ending in FIXED_BASELINES:
            values = [value for scores in scored if (value := scores.get(f"{self.key}_{ending}")) is not None]
            if values and not math.isclose(min(values), max(values), rel_tol=1e-4):
                spread = f"{self.score.text(min(values))} to {self.score.text(max(values))}"
                return [f"The data that were scored differ: the same baseline goes from {spread}."]
        return []

    def conclusion(self) -> str:
        scored = [recipe for recipe in self.recipes if recipe.values]
        if len(scored) < 2:
            return (
                f"{self.score.title}: {scored[0].text(self.score)}, for {scored[0].name}."
                if scored
                else "None has a score."
            )
        first, second = scored[:2]
        lead = abs(first.mean - second.mean)
        by = self.score.difference(lead).removeprefix("+")
        has_seeds = min(len(first.values), len(second.values)) > 1
        chance = (
            welch_half_interval(first, second)
            if has_seeds
            else max(first.half_interval or 0, second.half_interval or 0)
        )
        if lead <= max(chance, self.score.negligible(second.mean)):
            return f"It is a tie: in {self.score.title}, {first.name} is within {by} of {second.name}."
        caveat = "which is more than seeds explain" if has_seeds else "though one seed cannot rule out luck"
        verb = "scores better" if self.warnings() else "is better"
        return f"{first.name} {verb} than {second.name}, by {by} of {self.score.title}, {caveat}."


def by_kind(runs: list[Run]) -> dict[str, list[Run]]:
    kinds = defaultdict(list)
    for run in sorted(runs, key=lambda run: [*MODELS, run.kind].index(run.kind)):
        kinds[run.kind].append(run)
    return kinds


def as_text(cell: Any) -> Any:
    """A spreadsheet would run a name that begins as a formula does."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell


def as_csv(runs: list[Run]) -> str:
    """A row for each run, with its scores, its recipe's mean, and the flags in which runs of its kind differ."""
    rows = []
    for own in by_kind(runs).values():
        comparison = Comparison(own)
        flags = comparison.differing_flags()
        for number, recipe in enumerate(comparison.recipes, 1):
            for run in recipe.runs:
                row = {
                    "run": run.name,
                    "kind": run.kind,
                    "data": run.data,
                    "status": run.status,
                    "step": run.scored_step,
                }
                row |= {"seed": run.flags.get("seed"), "recipe": number, "main_score": comparison.key}
                row |= {
                    "recipe_mean": recipe.mean if recipe.values else None,
                    "recipe_half_interval": recipe.half_interval,
                }
                row |= {"baselines_beaten": sum(margin.outcome == "beats" for margin in margins_of(run))}
                row |= {f"flag/{name}": values[number - 1] for name, values in flags.items()}
                rows.append(row | {key: value for key, value in run.scores.items() if not key.startswith("horizon/")})
    file = io.StringIO()
    writer = csv.writer(file)
    columns = list(dict.fromkeys(key for row in rows for key in row))
    writer.writerow(map(as_text, columns))
    writer.writerows([as_text(row.get(column)) for column in columns] for row in rows)
    return file.getvalue()
