"""The robots in a mix of datasets, with the statistics that give their actions, states and rewards a scale."""

import itertools
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

import data
from parts.robots import discrete, scaling
from parts.robots.comparing import compare_datasets, warn_of_names, warn_of_units
from sources import as_matrix
from support.errors import require
from support.logger import say
from support.storage.files import read_json

SCALE = ("low", "high", "usual", "angles")
WHOLE_TURN = 0.9  # of the circle
FARTHEST = 1000  # deviations from the mean
LARGEST_REWARD = 1e9  # beyond it are the numbers that stand for an error, such as float32's largest


class Rest(TypedDict):
    rates: list[int]  # the scaled actions that are velocities and the like. The others are positions
    threshold: float  # the motion below which the robot counts as resting
    decay: float  # of a motion, in each frame


class Embodiment(TypedDict):
    id: int  # its row in the embedding
    low: list[float]  # the least raw actions
    high: list[float]  # and the greatest
    # The raw actions that become −1 and 1. Without these, `low` and `high` do, and what lies beyond is clipped.
    usual: NotRequired[list[list[float]]]
    angles: NotRequired[list[list[float]]]  # if any action is an angle that wraps round: `scaling.find_angles`
    action_count: int  # actions that lead to one latent
    cameras: list[str]
    action_names: NotRequired[list[str]]  # as far as the dataset has them
    choices: NotRequired[list[list[float]]]  # if its actions are discrete, all that there are
    dataset: NotRequired[str]  # the name of the first that has it
    rest: NotRequired[Rest | None]  # only in an old model: parts/legacy/rest.py
    # These are there if its episodes have such outcomes.
    state: NotRequired[list[list[float]]]  # the mean and the deviation of each number
    state_names: NotRequired[list[str]]
    reward: NotRequired[list[float]]  # the mean and the deviation
    success: NotRequired[float]  # the share of frames that show one
    end: NotRequired[float]  # the share of frames in which the world ends an episode, if it ever does


def embodiment_of(window: data.Window) -> str:
    other_side = window.cache.source.same_robot_as
    robot = window.fact("embodiment") or f"dataset {window.dataset if other_side is None else other_side}"
    return f"{robot}, {window.fact('action_dim')} actions"


def has_embodiment(name: str, window: data.Window) -> bool:
    return embodiment_of(window) == name


def published_scale(stats_file: str, width: int, name: str) -> dict[str, Any]:
    stats = read_json(Path(stats_file))
    bounds = [stats.get("state_01"), stats.get("state_99")]
    fits = all(isinstance(bound, list) and len(bound) == width for bound in bounds)
    require(fits, f"{stats_file} needs state_01 and state_99, of {width} numbers each, for {name}")
    low, high = as_matrix(bounds, stats_file).tolist()
    return {"low": low, "high": high}


def widened(rows: np.ndarray, low: np.ndarray, high: np.ndarray) -> list[list[float]]:
    """A column that seldom moves, such as a gripper, has no range between its percentiles. It gets its whole one."""
    rare = high - low < 1e-8
    rare |= [len(np.unique(column)) <= 32 and (column == column.round()).all() for column in rows.T]  # so does a mode
    return [np.where(rare, np.nanmin(rows, 0), low).tolist(), np.where(rare, np.nanmax(rows, 0), high).tolist()]


def action_scale(episodes: list[np.ndarray], clips: bool) -> dict[str, Any]:
    """An embodiment's `low`, `high`, `usual` and `angles`, from its actions in the training split."""
    rows = np.concatenate(episodes)
    if clips:
        low, high = widened(rows, *np.percentile(rows, [1, 99], axis=0))
        return {"low": low, "high": high}
    sound = scaling.without_glitches(rows)
    scale = {"low": np.nanmin(sound, 0).tolist(), "high": np.nanmax(sound, 0).tolist()}
    periods, middles, arcs = angles = scaling.find_angles(episodes)
    sound = scaling.without_glitches(scaling.unwrapped(rows, periods, middles))
    usual = np.array(widened(sound, *scaling.usual_range(sound)))
    usual = np.where(arcs > WHOLE_TURN, [middles - periods / 2, middles + periods / 2], usual)
    return scale | {"usual": usual.tolist()} | ({"angles": angles.tolist()} if periods.any() else {})


def usual_actions(embodiment: Embodiment) -> np.ndarray:
    """(2, A): the raw actions that become −1 and 1."""
    return np.array(embodiment.get("usual", [embodiment["low"], embodiment["high"]]), np.float32)


def turning(embodiment: Embodiment) -> list[int]:
    """The angles that go all the way round, so that no place to cut the circle would spare them a jump."""
    return [column for column, arc in enumerate(embodiment.get("angles", [[]])[-1]) if arc > WHOLE_TURN]


def scaled_width(embodiment: Embodiment) -> int:
    return len(embodiment.get("choices") or embodiment["low"]) + len(turning(embodiment))


def scaled_actions(actions: np.ndarray, embodiment: Embodiment) -> np.ndarray:
    """Raw (..., A) → (..., `scaled_width`). A discrete one is one-hot, and a `turning` one a sine and a cosine."""
    if "choices" in embodiment:
        choices = np.array(embodiment["choices"], np.float32)
        return (discrete.nearest(actions, choices)[..., None] == np.arange(len(choices))).astype(np.float32)
    if "angles" in embodiment:
        periods, middles, _ = np.array(embodiment["angles"])
        actions = scaling.unwrapped(actions.astype(np.float32), periods, middles)
    low, high = usual_actions(embodiment)
    scaled = ((2 * actions - low - high) / np.maximum(high - low, 1e-8)).astype(np.float32)
    if "usual" not in embodiment:
        return scaled.clip(-1, 1)
    scaled = np.where(high - low < 1e-8, 0, scaling.compressed(scaled))  # what never moved has no scale
    if columns := turning(embodiment):
        phases = np.float32(np.pi) * scaled[..., columns]
        scaled[..., columns] = np.sin(phases)
        scaled = np.concatenate([scaled, np.cos(phases)], -1)
    return scaled


def moments(rows: np.ndarray) -> list[Any]:
    """The mean and the deviation of each column, without its glitches. A constant gets a deviation of 1."""
    sound = np.ma.masked_invalid(scaling.without_glitches(rows))
    deviation = np.ma.filled(sound.std(0), 0)
    return [np.ma.filled(sound.mean(0), 0).tolist(), np.where(deviation > 1e-6, deviation, 1).tolist()]


def reward_moments(rewards: np.ndarray) -> list[float]:
    """The mean, and a deviation by which even the rarest of them is well within FARTHEST."""
    mean = rewards.mean(dtype=np.float64)
    deviation = max(rewards.std(dtype=np.float64), 2 * np.abs(rewards - mean).max() / FARTHEST)
    return [float(mean), float(deviation) if deviation > 1e-6 else 1.0]


def standardised(values: np.ndarray, mean: Any, deviation: Any) -> np.ndarray:
    """A state or a reward, with NaN for what is unknown or a glitch."""
    scaled = (values - mean) / deviation
    return np.where(np.abs(scaled) < FARTHEST, scaled, np.nan)


def add_outcome_statistics(embodiment: Embodiment, episodes: list[data.Window]) -> None:
    """Its state is that of its first episode that has one. A state of another width counts as unknown."""

    def rows(table: str, windows: list[data.Window]) -> np.ndarray:
        return np.concatenate([getattr(w.cache, table)(w.episode)[w.first + 1 : w.end] for w in windows])

    with_state = [window for window in episodes if window.fact("state_dim")]
    if with_state:
        first = with_state[0]
        alike = [window for window in with_state if window.fact("state_dim") == first.fact("state_dim")]
        embodiment["state"] = moments(rows("state", data.thinned(alike, 2000)))
        embodiment["state_names"] = first.cache.source.names_of(first.cache.source.state_keys)
    rewards = rows("reward", episodes)
    rewards = rewards[np.abs(rewards) < LARGEST_REWARD]
    if len(rewards):
        embodiment["reward"] = reward_moments(rewards)
    successes = rows("success", episodes)
    if np.isfinite(successes).any():
        embodiment["success"] = float(np.nanmean(successes))
    ends = rows("end", episodes)
    if (ends > 0).any():
        embodiment["end"] = float(np.nanmean(ends))


def state_width(embodiment: Embodiment) -> int:
    return len(embodiment["state"][0]) if "state" in embodiment else 0


def require_same_views(name: str, train: data.Windows) -> None:
    """One of a robot's cameras must be the same view in all its datasets. No order can do that for every choice."""
    sources = {window.dataset: window.cache.source for window in train.episodes() if has_embodiment(name, window)}
    views: dict[str, int] = {}
    for source in sources.values():
        for view, camera in enumerate(source.cameras):
            listed = "; ".join(f"{each.name} has {', '.join(each.cameras)}" for each in sources.values())
            problem = f"the cameras of {name} cannot be matched, since {camera} would be two views: {listed}"
            remedy = "Choose cameras that all have with --cameras, or give one of them another robot_type"
            require(views.setdefault(camera, view) == view, f"{problem}. {remedy}")


def find_embodiments(
    train: data.Windows, stats_file: str | None, are_discrete: bool | None = None, clips: bool = False
) -> dict[str, Embodiment]:
    """With `clips`, actions are scaled as Ctrl-World's published weights expect them."""
    examples: dict[str, data.Window] = {}
    for window in train.episodes():
        examples.setdefault(embodiment_of(window), window)
    # Ctrl-World's folders number their embodiments, and published weights expect those numbers.
    own_ids = {}
    for name, window in examples.items():
        label = window.fact("embodiment")
        if label.isdecimal() and int(label) < 16:
            own_ids[name] = int(label)
    free_ids = (number for number in itertools.count() if number not in own_ids.values())
    embodiments = {}
    for name, window in examples.items():
        require_same_views(name, train)
        compare_datasets(train, partial(has_embodiment, name))
        if stats_file:
            scale = published_scale(stats_file, window.fact("action_dim"), name)
        else:
            scale = action_scale(data.training_actions(train, partial(has_embodiment, name)), clips)
        for column in np.flatnonzero(scale.get("angles", [[]])[0]):
            say(f"{name}: action {column} is taken for an angle that wraps round")
        embodiments[name] = Embodiment(
            **scale,  # type: ignore[typeddict-item]
            id=own_ids[name] if name in own_ids else next(free_ids),
            action_count=window.cache.action_count,
            cameras=window.cache.source.cameras,
            action_names=window.cache.source.names_of(window.cache.source.action_keys),
            dataset=window.cache.source.name,
        )
        add_outcome_statistics(embodiments[name], [each for each in train.episodes() if has_embodiment(name, each)])
        declared = discrete.declared(are_discrete, window.cache.source)
        own = data.episode_actions(train.caches, partial(has_embodiment, name))
        choices = None if stats_file else discrete.find_choices(own, declared, name)
        if choices is not None:
            embodiments[name]["choices"] = choices.tolist()
    return embodiments


def same_robot(name: str, new: Embodiment, known: dict[str, Embodiment], train: data.Windows) -> str | None:
    """Which known embodiment this is. One that has no name goes by its dataset's, or its place, if its actions fit."""
    has_name = not name.startswith("dataset ")
    alike = [old for old in known if old.startswith("dataset ") and len(known[old]["low"]) == len(new["low"])]
    by_dataset = [old for old in alike if known[old].get("dataset") == new["dataset"] and not has_name]
    old_name = by_dataset[0] if by_dataset and name not in by_dataset else name
    if old_name not in known:
        return None
    old = known[old_name]
    rows = data.action_rows(train, partial(has_embodiment, name))
    if "choices" in old:
        return old_name if "choices" in new or discrete.are_among([rows], np.array(old["choices"])) else None
    warn_of_units(f"the actions of {name}", np.ptp(usual_actions(new), 0), np.ptp(usual_actions(old), 0), "--init")
    outside = data.share_outside(rows, old["low"], old["high"])
    if outside > 0.5 and not has_name:
        return None
    if outside > 0.05:
        clipped = "" if "usual" in old else ", and are clipped"
        say(f"WARNING: {outside:.0%} of the actions of {name} are outside the range of --init{clipped}")
    return old_name


def inherit_embodiments(
    found: dict[str, Embodiment], known: dict[str, Embodiment], train: data.Windows, args: Namespace
) -> tuple[dict[str, Embodiment], bool]:
    """What --init's weights know stays as they know it. Returns also whether they know any of these robots."""
    taken = {embodiment["id"] for embodiment in known.values()}
    free_ids = (number for number in itertools.count() if number not in taken)
    embodiments: dict[str, Embodiment] = {}
    absent = dict(known)
    for name, new in found.items():
        old_name = None if args.new_embodiment else same_robot(name, new, absent, train)
        if old_name is None:
            say(f"{name} is new to --init, so its statistics come from the data")
            embodiments[name] = new | {"id": next(free_ids)}
            continue
        say(f"{name} keeps the statistics of --init; --new_embodiment takes them from the data")
        old = absent.pop(old_name)
        if (old["cameras"], old["action_count"]) != (new["cameras"], new["action_count"]):
            say(f"WARNING: --init saw {name} through {', '.join(old['cameras'])}, every {old['action_count']} steps")
        warn_of_names(f"the actions of {name}", new["action_names"], old.get("action_names", []), "--init")
        if "state" in old and "state" in new:
            warn_of_units(f"the state of {name}", new["state"][1], old["state"][1], "--init")
        kept: Any = new | old | {"cameras": new["cameras"], "action_count": new["action_count"]}
        scale: Any = new if args.action_stats else old
        kept = {key: value for key, value in kept.items() if key not in SCALE}
        kept |= {key: scale[key] for key in SCALE if key in scale}
        if state_width(new) not in (0, state_width(old)):
            kept |= {"state": new["state"], "state_names": new["state_names"]}
        # On the old scale, much larger rewards would be slow to fit, or count as glitches.
        if "reward" in old and "reward" in new and new["reward"][1] > 2 * old["reward"][1]:
            kept["reward"] = new["reward"]
        kept.pop("choices", None)
        if "choices" in old:
            kept["choices"] = old["choices"] + [row for row in new.get("choices", []) if row not in old["choices"]]
        embodiments[name] = kept
    knows_any = len(absent) < len(known)
    if knows_any:  # then the weights stay whole, and still serve the robots that these data lack
        embodiments |= {name: old for name, old in absent.items() if name not in embodiments}
    return embodiments, knows_any


def check_known(train: data.Windows, embodiments: dict[str, Embodiment]) -> None:
    """A run that resumes on changed data has no weights for a new embodiment, or for a new discrete action."""
    remedy = "start a new run in another --out, with --init"
    for window in train.episodes():
        require(embodiment_of(window) in embodiments, f"{embodiment_of(window)} is new to this run: {remedy}")
    for name, embodiment in embodiments.items():
        if "choices" in embodiment:
            own = data.episode_actions(train.caches, partial(has_embodiment, name))
            require(discrete.are_among(own, np.array(embodiment["choices"])), f"{name} has a new action: {remedy}")
