"""Benchmarks: `bash run.sh bench` beside the peers, and `python -m tools.bench.caches` for datasets at scale."""
