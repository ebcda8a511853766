"""What a column holds, by the words in its name: an action, the state, or an instruction."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

# For each role, the first of these that a dataset has, at its top or under a group such as obs/.
STATES = ("state", "proprio", "qpos", "states", "agent_pos", "joint_positions", "observations", "observation", "obs")
REWARDS = ("reward", "rewards")
SUCCESSES = ("success", "is_success", "successes")
TIMES = (
    "timestamp",
    "timestamps",
    "time",
    "times",
    "t",
    "seconds",
    "time_s",
    "time_ms",
    "timestamp_ms",
    "timestamp_ns",
)
TEXTS: tuple[str, ...] = (
    "instruction",
    "language_instruction",
    "natural_language_instruction",
    "task",
    "current_task",
    "language",
)
TEXTS += ("lang", "instructions", "task_description", "task_instruction", "prompt", "caption", "text")

ACTION_WORDS = {"action", "actions"}
STATE_WORDS = {"state", "states", "proprio", "qpos"}
SENSED_WORDS = {"obs", "observation", "observations"}
# A column with one of these words is about an action or a state, and is none.
ABOUT_WORDS = {"annotation", "description", "dict", "embedding", "goal", "instruction", "is", "last", "logits", "logp"}
ABOUT_WORDS |= {"mask", "names", "next", "pad", "prev", "previous", "prob", "probs", "space", "terminate", *TIMES}
ABOUT_WORDS |= {"extrinsic", "extrinsics", "intrinsic", "intrinsics", "max", "mean", "min", "repeat", "std"}
# These say in which terms an action is given, and not what it moves.
TERMS = {"abs", "absolute", "rel", "relative", "delta", "raw", "normalized", "original", "target", "vector", "arm"}
TERMS |= {"joint", "joints", "qpos", "qvel", "cartesian", "ee", "eef", "tcp", "pose", "pos", "position", "positions"}
TERMS |= {"vel", "velocity", "velocities", "torque", "effort", "end", "effector", *ACTION_WORDS}
TURNS = {"rot", "rotation", "orientation", "ori", "quat", "quaternion", "euler", "rpy"}
WIDEST_STATE = 512  # numbers in one column; a wider one is a picture or an embedding


def words_of(name: str) -> list[str]:
    """obs/leftArm_2 has obs, left, arm and 2."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub("([a-z])([A-Z])", r"\1 \2", name).lower())


def first_named(keys: Iterable[str], names: tuple[str, ...]) -> list[str]:
    """The key, if any, whose last part is the earliest of these names."""
    for name in names:
        matches = [key for key in keys if re.split("[/.]", key)[-1].lower() == name and not key.startswith("next_")]
        if matches:
            return [min(matches, key=len)]
    return []


def having(keys: Iterable[str], wanted: set[str], unwanted: set[str]) -> list[str]:
    return [key for key in keys if wanted.intersection(words_of(key)) and unwanted.isdisjoint(words_of(key))]


# ----------------------------------------------------------------------------------------------------------- actions


def action_columns(keys: Iterable[str]) -> list[str]:
    return having(keys, ACTION_WORDS, ABOUT_WORDS | STATE_WORDS - {"qpos"} | SENSED_WORDS)


def what_it_moves(key: str) -> frozenset[str]:
    """base_action moves the base. With no word left, as in actions_abs or action.joints, it is the robot."""
    return frozenset(words_of(key)) - TERMS


def is_part_of(part: np.ndarray, whole: np.ndarray) -> bool:
    width = part.shape[1]
    return any(np.array_equal(part, whole[:, first : first + width]) for first in range(whole.shape[1] - width + 1))


def distinct_actions(keys: list[str], known: list[str], read: Callable[[str], np.ndarray]) -> list[str]:
    """The `known` columns, and each of `keys` that says something more. Empty if only the user can choose.

    Two columns say the same if they move the same thing in other terms, or if one's numbers are among the other's.
    `read` gives an episode's rows of a column, (T, A).
    """
    wholes = [key for key in keys if not what_it_moves(key)]
    plain = [key for key in wholes if words_of(key) in (["action"], ["actions"])]
    if not known and not plain:
        arms = [moved for moved in map(what_it_moves, keys) if moved <= {"left", "right"}]
        if len(arms) > len(set(arms)):
            return []
    taken = known or (plain or wholes)[:1]
    others = [key for key in keys if key not in taken and key not in wholes]
    if known or plain:  # such a column holds the rotation too
        others = [key for key in others if TURNS.isdisjoint(what_it_moves(key))]
    if taken and others:
        whole = np.concatenate([read(key) for key in taken], 1)
        parts = {key: read(key) for key in others}
        copies = {key: rows for key, rows in parts.items() if is_part_of(rows, whole)}
        # Numbers that stand still may be equal by chance, unless the columns make up the whole between them.
        make_up_whole = len(copies) > 1 and sum(rows.shape[1] for rows in copies.values()) == whole.shape[1]
        others = [key for key in others if key not in copies or not (make_up_whole or np.ptp(copies[key], 0).any())]
    for key in others:
        if what_it_moves(key) not in map(what_it_moves, taken):
            taken = [*taken, key]
    return taken if known or plain else sorted(taken, key=keys.index)


# --------------------------------------------------------------------------------------------- state and instruction


def state_columns(widths: Mapping[str, int]) -> list[str]:
    """The one that is called the state; else all that have such a word; else all that were observed."""
    narrow = [key for key, width in widths.items() if 0 < width <= WIDEST_STATE]
    unwanted = ABOUT_WORDS | ACTION_WORDS | {"cam", "camera"}
    states = having(narrow, {"state", "states", "proprio"}, unwanted)
    return first_named(widths, STATES) or states or having(narrow, SENSED_WORDS | STATE_WORDS, unwanted)


def as_text(value: Any) -> str:
    """A string, bytes, a row of code points that is padded with zeros, or the first of several such."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        codes = [code for code in value.ravel().tolist() if code]
        if len(set(codes)) < 2 or not all(32 <= code < 0x110000 for code in codes):  # an index, or a model's tokens
            return ""
        return as_text(bytes(codes) if value.dtype == np.uint8 else "".join(map(chr, codes)))
    if isinstance(value, np.ndarray):
        value = list(value.ravel()[:1])
    if isinstance(value, list):
        return as_text(value[0]) if value else ""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return value.strip() if isinstance(value, str) else ""


def flattened(attributes: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested values by their paths. Writers often nest by putting JSON into a string."""
    found: dict[str, Any] = {}
    for key, value in attributes.items():
        if isinstance(value, (str, bytes)) and as_text(value).startswith("{"):
            with suppress(ValueError, RecursionError):  # then it is only text
                value = json.loads(value)
        found |= flattened(value, f"{prefix}{key}/") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return found


def instruction_in(attributes: Mapping[str, Any]) -> str:
    """The text under one of the usual names, or else the first that lies below one, as in instructions/seen."""
    keys = [key for name in TEXTS for key in first_named(attributes, (name,))]
    keys += [key for key in attributes if {"instruction", "instructions", "language"}.intersection(key.split("/"))]
    return next(filter(None, (as_text(attributes[key]) for key in keys)), "")
