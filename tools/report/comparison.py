"""Runs of one kind of model side by side: which is better, and how they differ. Seeds of one recipe count as one."""

import math
import os
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scipy import stats

from support.flags import roles_of
from support.margins import student_95
from support.storage.files import to_json, without_paths
from tools.report.glossary import MODELS, Score, score_of
from tools.report.runs import Run, main_key, short_names
from tools.report.verdicts import margins_of

# These baselines use no model, so they are the same wherever the same windows are scored.
FIXED_BASELINES = ("mean_image", "copy", "linear", "random")


@dataclass
class Recipe:
    """Runs that differ only in their seeds."""

    runs: list[Run]
    values: list[float]  # of the main score, one for each run, or none

    @property
    def name(self) -> str:
        return ", ".join(run.name for run in self.runs)

    @property
    def is_finished(self) -> bool:
        return self.runs[0].is_finished

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)

    @property
    def variance(self) -> float:
        """Of the mean."""
        return statistics.variance(self.values) / len(self.values)

    @property
    def half_interval(self) -> float | None:
        """Two seeds say next to nothing about the spread, and equal scores nothing at all."""
        has_spread = len(self.values) > 2 and self.variance > 0
        return student_95(len(self.values) - 1) * math.sqrt(self.variance) if has_spread else None

    def text(self, score: Score) -> str:
        first = self.runs[0]
        state = "" if self.is_finished else f"{first.status} at step {first.step:,}; "
        if not self.values:
            return f"{state}no score"
        state += "" if self.is_finished else f"at step {first.scored_step:,}, "
        each = [f"{score.text(value)} with seed {run.flags.get('seed')}" for run, value in zip(self.runs, self.values)]
        if len(each) == 1:
            return state + each[0]
        interval = ""
        if self.half_interval:
            ends = [self.mean - self.half_interval, self.mean + self.half_interval]
            low, high = (score.text(min(1, max(0, end)) if score.unit == "%" else end) for end in ends)
            interval = f" (95% interval: {low} to {high})"
        return f"{state}{score.text(self.mean)}{interval}, the mean of {', '.join(each)}"


def welch_half_interval(first: Recipe, second: Recipe) -> float:
    if not first.variance + second.variance:
        return 0.0
    low, high = stats.ttest_ind(first.values, second.values, equal_var=False).confidence_interval()
    return float(high - low) / 2


def with_short_paths(values: list[Any]) -> list[Any]:
    """One flag's values, each of which may be a list, with no absolute path. Those that differ still do."""
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    names = short_names(Path(item) for item in items if isinstance(item, str) and os.path.isabs(item))

    def short(value: Any) -> Any:
        if isinstance(value, list):
            return [short(item) for item in value]
        return names.get(Path(value), without_paths(value)) if isinstance(value, str) else value

    return short(values)


class Comparison:
    def __init__(self, runs: list[Run]) -> None:
        self.runs = runs
        self.key = main_key(runs)
        self.score = score_of(self.key)
        # Runs import other modules as they go other ways, and earlier releases recorded fewer.
        names = {name for run in runs for name in run.code}
        self.edited = [name for name in names if len({run.code[name] for run in runs if name in run.code}) > 1]
        groups = defaultdict(list)
        for run in runs:
            flags = sorted((name, value) for name, value in self.flags_of(run).items() if name != "seed")
            groups[to_json([flags, run.scored_step, run.status, self.value_of(run) is None])].append(run)
        self.recipes = []
        for group in groups.values():
            # A seed that comes twice shows that something else differs, such as the codec or the machine.
            are_seeds = len({run.flags.get("seed") for run in group}) == len(group)
            for own in [group] if are_seeds else [[run] for run in group]:
                values = [value for run in own if (value := self.value_of(run)) is not None]
                self.recipes.append(Recipe(own, values))
        sign = 1 if self.score.lower_is_better else -1
        self.recipes.sort(
            key=lambda recipe: (not recipe.is_finished, sign * recipe.mean if recipe.values else math.inf)
        )

    def value_of(self, run: Run) -> float | None:
        return None if run.status == "diverged" else run.scores.get(self.key)

    def flags_of(self, run: Run) -> dict[str, Any]:
        return run.flags | {f"the text of {name}": run.code.get(name) for name in self.edited}

    def differing_flags(self) -> dict[str, list[Any]]:
        """For each such flag, each recipe's value."""
        flags = [self.flags_of(recipe.runs[0]) for recipe in self.recipes]
        names = sorted({name for own in flags for name in own} - {"seed"})
        values = {name: [own.get(name) for own in flags] for name in names}
        if len({recipe.runs[0].codec.get("identity") for recipe in self.recipes}) > 1:
            values["vae"] = [recipe.runs[0].config.get("vae") for recipe in self.recipes]
            values["the codec's weights"] = [recipe.runs[0].codec.get("identity") for recipe in self.recipes]
        return {name: with_short_paths(own) for name, own in values.items() if any(value != own[0] for value in own)}

    def warnings(self) -> list[str]:
        roles = roles_of(self.runs[0].kind) | {"data": "dataset", "val_data_dir": "dataset"}
        if differing := [f"--{name}" for name in self.differing_flags() if roles.get(name) == "dataset"]:
            return [f"The data differ ({', '.join(differing)}), so these scores do not compare."]
        scored = [run.scores for run in self.runs if run.scores]
        for ending in FIXED_BASELINES:
            values = [value for scores in scored if (value := scores.get(f"{self.key}_{ending}")) is not None]
            if values and not math.isclose(min(values), max(values), rel_tol=1e-4):
                spread = f"{self.score.text(min(values))} to {self.score.text(max(values))}"
                return [f"The data that were scored differ: the same baseline goes from {spread}."]
        return []

    def conclusion(self) -> str:
        scored = [recipe for recipe in self.recipes if recipe.values and recipe.is_finished]
        unfinished = [recipe for recipe in self.recipes if not recipe.is_finished]
        left_out = "".join(f" Not ranked: {recipe.name}, {recipe.text(self.score)}." for recipe in unfinished)
        if not scored:
            return f"No finished run has a score.{left_out}"
        if len(scored) == 1:
            return f"{self.score.title} of {scored[0].name}: {scored[0].text(self.score)}.{left_out}"
        return self.judge(scored[0], scored[1]) + left_out

    def judge(self, first: Recipe, second: Recipe) -> str:
        lead = abs(first.mean - second.mean)
        by = self.score.difference(lead).removeprefix("+")
        gap = f"by {by} of {self.score.title} ({self.score.text(first.mean)} against {self.score.text(second.mean)})"
        negligible = self.score.negligible(second.mean)
        has_seeds = min(len(first.values), len(second.values)) > 1
        chance = max(first.half_interval or 0, second.half_interval or 0)
        if has_seeds:
            chance = welch_half_interval(first, second)
        if lead + chance <= negligible and (has_seeds or lead == 0):
            return f"It is a tie: in {self.score.title}, {first.name} is within {by} of {second.name}."
        if lead <= max(chance, negligible):
            return f"There are too few seeds to tell: {first.name} is ahead of {second.name} {gap}."
        caveat = "which is more than seeds explain" if has_seeds else "but there are too few seeds to tell it from luck"
        verb = "scores better" if self.warnings() or not has_seeds else "is better"
        return f"{first.name} {verb} than {second.name}, {gap}, {caveat}."


def by_kind(runs: list[Run]) -> dict[str, list[Run]]:
    kinds = defaultdict(list)
    for run in sorted(runs, key=lambda run: [*MODELS, run.kind].index(run.kind)):
        kinds[run.kind].append(run)
    return kinds


def csv_rows(runs: list[Run]) -> list[dict[str, Any]]:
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
    return rows
