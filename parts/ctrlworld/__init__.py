"""Around train_ctrlworld.py: its inputs, outcomes, simulator and scores, and SVD's adapter."""

from parts.ctrlworld import svd
from parts.ctrlworld.conditioning import Conditioned, Shape, per_view, per_window, with_presence
from parts.ctrlworld.evaluation import Evaluator
from parts.ctrlworld.frozen import choose_codec, inherited
from parts.ctrlworld.inputs import Inputs, example_pairs
from parts.ctrlworld.outcomes import open_outcomes
from parts.ctrlworld.reader import Reader
from parts.ctrlworld.simulator import Simulator

__all__ = [
    "Conditioned",
    "Evaluator",
    "Inputs",
    "Reader",
    "Shape",
    "Simulator",
    "choose_codec",
    "example_pairs",
    "inherited",
    "open_outcomes",
    "per_view",
    "per_window",
    "svd",
    "with_presence",
]
