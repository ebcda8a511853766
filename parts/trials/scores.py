"""What rollouts say of policies: their scores with intervals, the table of those, and when not to believe it."""

import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np

from parts.trials.rollouts import Rollout, Trial
from sources import collected
from support import metrics
from support.errors import InputError, printable, require
from support.logger import say
from support.margins import student_95
from support.storage.files import to_json, write_text
from support.storage.store import read_note

Row = dict[str, Any]


def interval_of(values: np.ndarray, episodes: list[Any], is_share: bool) -> tuple[float, float]:
    """95%, of the mean. Starts in one episode tend to end alike, so episodes are what is counted."""
    mean = float(values.mean())
    _, places = np.unique(episodes, axis=0, return_inverse=True)
    residuals = np.bincount(places.ravel(), values - mean)
    count = len(residuals)
    if is_share:
        return metrics.wilson(mean, count)
    variance = float(np.square(residuals).sum()) / len(values) ** 2
    half = student_95(count - 1) * math.sqrt(variance * count / (count - 1)) if count > 1 else math.nan
    return mean - half, mean + half


def scores_of(rollouts: list[Rollout], has_success: bool, prefix: str = "") -> Row:
    """Success and return, as far as they are known: each one's mean, its 95% interval, and its value by start."""
    columns = {"success": np.array([each.succeeded for each in rollouts])}
    if has_success or np.isfinite(columns["success"]).any():  # some environments mention it only when there is one
        columns["success"] = np.nan_to_num(columns["success"])
    columns["return"] = np.array([each.total_reward for each in rollouts])
    episodes = [each.start.window.key for each in rollouts]
    scores: Row = {}
    for name, values in columns.items():
        if np.isfinite(values).any():
            scores[prefix + name] = float(values.mean())
            scores[f"{prefix}{name}_interval"] = list(interval_of(values, episodes, name == "success"))
            scores[f"{prefix}{name}_by_episode"] = values.tolist()
    if f"{prefix}success" in scores:
        scores[f"{prefix}seconds_by_episode"] = [each.seconds for each in rollouts]
    return scores


def row_of(name: str, trial: Trial, imagined: list[Rollout], true: list[Rollout]) -> Row:
    row: Row = {"policy": name} | scores_of(imagined, has_success=False)
    if true:
        row |= scores_of(true, trial.world_tells_success, "true_")
        row["true_cut"] = sum(not rollout.outcomes[-1].is_end for rollout in true)
        row["true_frames"] = max(math.ceil((len(each.outcomes) - 1) / each.outcomes_a_frame) for each in true)
    return row


def rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Spearman's, with ties sharing their mean rank. NaN if either side is all one value."""
    from scipy import stats  # which takes a second

    return float(stats.spearmanr(first, second).statistic) if np.ptp(first) and np.ptp(second) else math.nan


def agreement(rows: list[Row]) -> Row:
    """Of the model with the true world, over these policies: by success, or else by return."""
    names = [name for name in ("success", "return") if all({name, f"true_{name}"} <= row.keys() for row in rows)]
    if len(rows) < 2 or not names:
        return {}
    imagined = np.array([row[names[0]] for row in rows])
    true = np.array([row[f"true_{names[0]}"] for row in rows])
    gap = float(np.abs(imagined - true).mean())
    result = {"compared": names[0], "rank_correlation": rank_correlation(imagined, true), "mean_gap": gap}
    if names[0] == "success":
        claimed = np.concatenate([row["success_by_episode"] for row in rows]) == 1
        achieved = np.concatenate([row["true_success_by_episode"] for row in rows]) == 1
        result["precision"] = float(achieved[claimed].mean()) if claimed.any() else math.nan
    return result


def main_score(rows: list[Row]) -> str:
    """What policies are compared by, if anything."""
    return next((name for name in ("success", "return") if rows and all(name in row for row in rows)), "")


def pairs_of(rows: list[Row], episodes: list[Any]) -> list[Row]:
    """Every two policies, by a sign test over the episodes that they started from, which for successes is McNemar's.

    The p-values have Holm's correction, since among many pairs some would differ by chance.
    """
    from scipy import stats

    score = main_score(rows)
    _, places = np.unique(episodes, axis=0, return_inverse=True)
    pairs = []
    for first, second in itertools.combinations(rows if score else [], 2):
        gaps = np.bincount(places.ravel(), np.subtract(first[f"{score}_by_episode"], second[f"{score}_by_episode"]))
        if np.sign(gaps).sum() < 0:
            first, second, gaps = second, first, -gaps
        wins = int((gaps > 0).sum())
        losses = int((gaps < 0).sum())
        p = float(stats.binomtest(wins, wins + losses).pvalue) if wins else 1.0
        pairs.append({"better": first["policy"], "worse": second["policy"], "wins": wins, "losses": losses, "p": p})
    largest = 0.0
    for rank, pair in enumerate(sorted(pairs, key=lambda pair: pair["p"])):
        largest = max(largest, min(1.0, pair["p"] * (len(pairs) - rank)))
        pair |= {"p": largest, "differ": largest < 0.05}
    return pairs


def comparisons(pairs: list[Row]) -> list[str]:
    """A sentence for each policy that beats another."""
    beaten: dict[str, list[str]] = {}
    for pair in sorted(pairs, key=lambda pair: pair["p"]):
        if pair["differ"]:
            beaten.setdefault(pair["better"], []).append(
                f"{pair['worse']} ({pair['wins']} episodes to {pair['losses']})"
            )
    lines = [printable(f"{better} beats {' and '.join(others)}") for better, others in beaten.items()]
    if not all(pair["differ"] for pair in pairs):
        lines.append(
            f"no {'other ' if lines else ''}two policies differ by more than chance (that takes at least 6 episodes)"
        )
    return lines


def cells_of(rows: list[Row]) -> list[list[str]]:
    """Of the table, with its heading."""
    titles = {"success": "imagined success", "true_success": "true success"}
    titles |= {"return": "imagined return", "true_return": "true return"}
    titles = {name: title for name, title in titles.items() if any(name in row for row in rows)}

    def cell(row: Row, name: str) -> str:
        if name not in row:
            return "failed" if "error" in row else ""
        low, high = row[f"{name}_interval"]
        if name.endswith("success"):
            return f"{row[name]:4.0%} ({abs(low):.0%} to {high:.0%})"
        return f"{row[name]:.3g} " + (f"({low:.3g} to {high:.3g})" if math.isfinite(low) else "(one episode)")

    lines = [["policy", *titles.values()]]
    lines += [[printable(row["policy"]), *(cell(row, name) for name in titles)] for row in rows]
    return lines


def table(rows: list[Row]) -> str:
    lines = cells_of(rows)
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def say_chosen(choices: list[str]) -> None:
    if choices:
        say(f"these held-out episodes may flatter the model, since they also chose {', and '.join(choices)}")


def say_scores(result: Row) -> None:
    rows = result["policies"]
    origin = printable(result.get("starts_from") or "held-out episodes")
    say(f"{len(result['starts'])} initial states from {origin}, {result['frames']} frames each, with 95% intervals:")
    say(table(rows))
    for line in comparisons(result.get("pairs", [])):
        say(line)
    for row in rows:
        if row.get("true_frames", 0) > result["frames"]:
            lengths = f"true episodes of up to {row['true_frames']} frames, and imagined ones of {result['frames']}"
            say(f"{printable(row['policy'])} has {lengths}: give --frames to compare the two")
    if cut := [row for row in rows if row.get("true_cut")]:
        count = sum(row["true_cut"] for row in cut)
        say(f"{count} true episodes had not ended after {max(row['true_frames'] for row in cut)} frames, and were cut")
    if not any(row.keys() & {"success", "return"} for row in rows):
        say("the data have no success or reward: use `bash run.sh label`, or give --success FILE.py:FUNCTION")
    if "compared" in result:
        gap = result["mean_gap"]
        words = f"{100 * gap:.1f} points" if result["compared"] == "success" else f"{gap:.3g}"
        if math.isfinite(result.get("precision", math.nan)):
            words += f", and {result['precision']:.0%} of the imagined successes are true"
        correlation = result["rank_correlation"]
        ranking = f"rank correlation {correlation:.2f}" if math.isfinite(correlation) else "all tie on one side"
        say(f"against the true world: {ranking}, mean gap {words}")
    say_chosen(result.get("chosen_on_held_out", []))
    if "self_test" in result:
        say(result["self_test"]["text"])
    for doubt in result.get("warnings", []):
        say(f"WARNING: {doubt}")


def outside_warnings(policy: str, share: float, known: str) -> list[str]:
    return (
        [f"{share:.0%} of the actions of {policy} are far outside {known}. Check their units"] if share > 0.05 else []
    )


def require_free(file: Path) -> None:
    """--json may replace earlier scores, and nothing else, such as a dataset's description or a run's flags."""
    require(file.parent.is_dir() and not file.is_dir(), f"--json {file} cannot be written: give a file in a folder")
    is_empty = not file.is_file() or not file.stat().st_size
    is_free = file.name != collected.ABOUT and (
        is_empty or any(key in read_note(file) for key in ("policies", "dataset_steps"))
    )
    require(is_free and file.suffix != ".pt", f"--json {file} would replace a file that holds no scores: give another")


def write_scores(file: Path, result: Row) -> None:
    try:
        write_text(file, to_json(result, indent=2))
    except OSError as error:
        say(to_json(result))
        raise InputError(f"cannot write {file}: {error.strerror}. Its text is above") from error
