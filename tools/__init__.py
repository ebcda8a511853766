"""Things to do with a trained model. Run them as `python -m tools.NAME`, or through run.sh."""
