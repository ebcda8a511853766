"""How sure a score's margin over its baseline is. Windows of one episode are alike, so episodes are what is counted."""

import math
from collections.abc import Callable, Hashable

import numpy as np

# A score's baselines are the keys that add one of these to its name.
BASELINES = (
    "mean_image",
    "mean",
    "downsampled",
    "copy",
    "copy_codec",
    "nearest",
    "shuffled_actions",
    "linear",
    "ballistic",
    "random",
    "no_trm",
    "untrained",
    "chance",
)
Tally = dict[Hashable, list[float]]  # for each episode, the sum of its values and their number


def student_95(degrees: float) -> float:
    from scipy.special import stdtrit  # scipy.stats takes a second to import

    return float(stdtrit(degrees, 0.975))


def interval(score: Tally, baseline: Tally, scale: Callable[[float], float]) -> dict[str, float]:
    """The 95% interval of scale(score's mean) − scale(baseline's), by leaving out each episode in turn."""
    episodes = [episode for episode in score if episode in baseline]
    count = len(episodes)
    if count < 2:
        return {"episodes": count}
    tallies = np.array([[score[episode], baseline[episode]] for episode in episodes])  # (episodes, 2 sides, 2)

    def margin(totals: np.ndarray) -> float:
        ours, theirs = totals[:, 0] / totals[:, 1]
        return float(scale(ours) - scale(theirs))

    everything = tallies.sum(0)
    half = student_95(count - 1) * math.sqrt((count - 1) * np.var([margin(everything - own) for own in tallies]))
    return {"low": margin(everything) - half, "high": margin(everything) + half, "episodes": count}
