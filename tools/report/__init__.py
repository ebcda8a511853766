"""The parts of `run.sh report`: runs, what their scores mean, verdicts, comparisons, charts and the page."""
