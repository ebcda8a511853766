"""Whether an episode's pictures change in step with its actions, or with those of the next row or the row before."""

import numpy as np

FEWEST_ROWS = 50


def changes(pictures: np.ndarray) -> np.ndarray:
    """(T, H, W) → (T − 1, 3): the shift down and right, as in Lucas and Kanade (1981), and the mean change."""
    grey = pictures.astype(np.float32)
    change = np.diff(grey, axis=0)
    slopes = np.stack([np.gradient((grey[1:] + grey[:-1]) / 2, axis=axis) for axis in (1, 2)], -1)
    weights = np.abs(change)[..., None]  # or a still background would outvote a small thing that moves
    shifts = -(weights * slopes * change[..., None]).sum((1, 2)) / ((weights * slopes**2).sum((1, 2)) + 1e-3)
    return np.column_stack([shifts, np.abs(change).mean((1, 2))])


def explained(inputs: np.ndarray, targets: np.ndarray) -> float:
    """The share of the targets' variance that a ridge regression explains in the rows that it was not fitted on."""
    x, y = ((rows - rows.mean(0)) / (rows.std(0) + 1e-9) for rows in (inputs.astype(np.float64), targets))
    errors = 0.0
    for fitted in (np.arange(len(x)) // 10 % 2 == half for half in (0, 1)):
        weights = np.linalg.solve(x[fitted].T @ x[fitted] + 0.02 * len(x) * np.eye(x.shape[1]), x[fitted].T @ y[fitted])
        errors += np.square(x[~fitted] @ weights - y[~fitted]).sum()
    return max(0.0, 1 - errors / max(np.square(y).sum(), 1e-9))


def fit_at(offset: int, episodes: list[tuple[np.ndarray, np.ndarray]]) -> float:
    """How well the actions `offset` rows later explain the changes: as velocities, or else as target positions."""
    targets = np.concatenate([moved[2:-1] for moved, _ in episodes])
    fits = []
    for order in (0, 1):
        commands = [np.diff(actions, order, 0, prepend=actions[:order]) for _, actions in episodes]
        rows = np.concatenate([own[2 + offset : len(own) - 1 + offset] for own in commands])
        size = np.linalg.norm(rows / (rows.std(0) + 1e-9), axis=1)
        fits.append(explained(np.column_stack([rows, size]), targets))
    return max(fits)


def verdict(episodes: list[tuple[np.ndarray, np.ndarray]], way: str) -> str:
    """`episodes` have their `changes` and their actions, as many of each, which were read to lead this `way`.

    A real robot lags its commands, so under "from" only a picture that moves before its action is a disagreement.
    """
    episodes = [(moved, actions) for moved, actions in episodes if len(actions) > 4 and actions.shape[1]]
    if sum(len(actions) for _, actions in episodes) < FEWEST_ROWS:
        return "cannot tell, from so few steps"
    other_way = "from" if way == "to" else "to"
    ours = fit_at(0, episodes)
    theirs = fit_at(-1 if way == "to" else 1, episodes)
    figures = f"the actions explain {ours:.0%} of their changes, and {theirs:.0%} if read the other way"
    if theirs > 1.25 * ours + 0.05:
        return f"DISAGREE: {figures}. Give --actions_lead {other_way}"
    return f"agree: {figures}" if ours > 1.25 * theirs + 0.05 else f"cannot tell: {figures}"
