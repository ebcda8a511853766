"""The commands, and the environment. Run a command through run.sh, or as `python -m tools.NAME`."""
