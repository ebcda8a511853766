"""Around train_tokenizer.py: its tasks and its scores."""

from parts.tokenizer.evaluation import Evaluator, open_lpips
from parts.tokenizer.tasks import Episodes

__all__ = ["Episodes", "Evaluator", "open_lpips"]
