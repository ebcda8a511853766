"""Whether a run beats its baselines. That takes a margin that is neither negligible nor within chance."""

from dataclasses import dataclass

from tools.report.glossary import BASELINE_NAMES, Score, score_of, split_baseline
from tools.report.runs import Run


@dataclass
class Margin:
    key: str  # of the score
    ending: str  # which the baseline's key adds to that
    value: float | None
    baseline_value: float | None
    bounds: tuple[float, float] | None  # the 95% interval of the score less the baseline
    episodes: int

    @property
    def baseline(self) -> str:
        return BASELINE_NAMES[self.ending]

    @property
    def score(self) -> Score:
        return score_of(self.key)

    @property
    def outcome(self) -> str:
        """beats, ties or loses; or leads, where nothing says how sure a lead is."""
        if self.value is None or self.baseline_value is None:
            return "loses"
        difference = self.value - self.baseline_value
        is_within_chance = self.bounds is not None and self.bounds[0] <= 0 <= self.bounds[1]
        if is_within_chance or abs(difference) <= self.score.negligible(self.baseline_value):
            return "ties"
        if (difference < 0) != self.score.lower_is_better:
            return "loses"
        return "beats" if self.bounds else "leads"

    @property
    def is_ahead(self) -> bool:
        return self.value is not None and (self.baseline_value is None or self.outcome in ("beats", "leads"))

    @property
    def size(self) -> str:
        if self.value is None or self.baseline_value is None:
            return "not finite"
        return self.score.difference(self.value - self.baseline_value)

    @property
    def interval(self) -> str:
        if self.bounds is None:
            return "one episode gives no interval" if self.episodes == 1 else "no interval"
        low, high = (self.score.difference(bound, with_unit=False) for bound in self.bounds)
        noun = "goals" if self.key in ("success", "success_hard") else "episodes"
        return f"{low} to {high}, over {self.episodes} {noun}"


VERBS = {"beats": "beats", "leads": "may beat", "ties": "ties with", "loses": "loses to"}
TONES = {"beats": "good", "ties": "warn", "loses": "bad", "leads": "warn"}


def margins_of(run: Run) -> list[Margin]:
    scores = run.scores
    if "action_accuracy" in scores:
        scores = {"action_accuracy_chance": 0.5} | scores  # the first release did not write it down
    margins = []
    for name, value in scores.items():
        key, ending = split_baseline(name)
        if ending and key in scores and not name.startswith(("horizon/", "type/")):  # details get no verdict
            low, high = scores.get(f"margin/{name}/low"), scores.get(f"margin/{name}/high")
            bounds = None if low is None or high is None else (low, high)
            episodes = int(scores.get(f"margin/{name}/episodes") or 0)
            margins.append(Margin(key, ending, scores[key], value, bounds, episodes))
    keys = list(scores)
    return sorted(margins, key=lambda margin: (margin.key != run.headline, keys.index(margin.key)))


def verdict(run: Run) -> tuple[str, str]:
    """A few words, and their tone: good, warn or bad."""
    if run.status in ("diverged", "crashed"):
        return f"It {run.status} at step {run.step:,}.", "bad"
    outcomes = [margin.outcome for margin in margins_of(run)]
    if not outcomes:
        return "It has no baseline to be judged by." if run.scores else "It has not been evaluated.", "warn"
    if set(outcomes) == {"beats"}:
        return "It beats every baseline.", "good"
    counts = [f"{word} {outcomes.count(outcome)}" for outcome, word in VERBS.items() if outcome in outcomes]
    listed = " and ".join(filter(None, [", ".join(counts[:-1]), counts[-1]]))
    return f"It {listed} of its {len(outcomes)} baselines.", "bad" if "loses" in outcomes else "warn"


def remarks(run: Run) -> list[str]:
    """How far it got, which step its scores are from, and whether an earlier one was better."""
    planned = f" of {run.config['max_steps']:,}" if isinstance(run.config.get("max_steps"), int) else ""
    said = {
        "stopped": [f"It is unfinished: it was stopped at step {run.step:,}{planned}."],
        "running": [f"It is unfinished: it is running, at step {run.step:,}{planned}."],
        "crashed": ["It ended without a summary, so it was killed or met an error. Its command continues it."],
    }.get(run.status, [])
    said += [f"Changed: {change}." for change in run.summary.get("changes", [])]
    if run.config.get("smoke"):
        said.append("It is a --smoke run, which is not meant to learn.")
    if not run.scores:
        return said
    said.append(
        f"The scores are from step {run.scored_step:,}" + (", by --eval_only." if run.config.get("eval_only") else ".")
    )
    key = "psnr" if run.headline == "dino" else run.headline  # DINO is scored only at the end
    score = score_of(key)
    last = run.scores.get(key)
    best = run.best.progress.eval.get(key) if run.best and run.best.step != run.scored_step else None
    if run.best and best is not None and Margin(key, "", best, last, None, 0).is_ahead:
        said.append(f"best.pt is better: {score.text(best)} at step {run.best.step:,}, against {score.text(last)}.")
        said.append("It was chosen by these same held-out episodes.")
    margins = margins_of(run)
    for margin in [margin for margin in margins if margin.outcome in ("ties", "loses")][:2]:
        said.append(f"{margin.score.title} {VERBS[margin.outcome]} {margin.baseline}.")
    if any(margin.outcome == "leads" for margin in margins):
        said.append("Without an interval, a better score may be chance.")
    return said
