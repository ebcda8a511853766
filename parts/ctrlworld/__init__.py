"""Around train_ctrlworld.py: its inputs, outcomes, simulator and scores, and SVD's adapter."""

from parts.ctrlworld import svd
from parts.ctrlworld.conditioning import (
    REACH,
    Conditioned,
    Shape,
    action_shape,
    flat,
    has_dynamics,
    per_view,
    per_window,
    role_masks,
    unflat,
    with_presence,
    with_skip,
)
from parts.ctrlworld.drawing import open_drawer
from parts.ctrlworld.evaluation import Evaluator, add_output_flags
from parts.ctrlworld.frozen import add_frozen_model_flags, choose_codec, inherited, open_codec, open_text_encoder
from parts.ctrlworld.inputs import Inputs, describe_data, example_pairs, of_known_robots, open_init, state_changes
from parts.ctrlworld.misses import CLIPS, ObjectClips
from parts.ctrlworld.objects import add_roles
from parts.ctrlworld.outcomes import open_outcomes
from parts.ctrlworld.reader import Reader
from parts.ctrlworld.simulator import Simulator
from parts.legacy import rest

__all__ = [
    "Conditioned",
    "Evaluator",
    "Inputs",
    "ObjectClips",
    "add_roles",
    "flat",
    "role_masks",
    "unflat",
    "Reader",
    "Shape",
    "Simulator",
    "add_frozen_model_flags",
    "add_output_flags",
    "choose_codec",
    "describe_data",
    "example_pairs",
    "inherited",
    "of_known_robots",
    "open_codec",
    "open_drawer",
    "open_init",
    "open_outcomes",
    "open_text_encoder",
    "per_view",
    "per_window",
    "rest",
    "REACH",
    "CLIPS",
    "action_shape",
    "has_dynamics",
    "with_skip",
    "state_changes",
    "svd",
    "with_presence",
]
