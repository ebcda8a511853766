"""How caching scales: time and peak memory by episodes and by length, opening a large cache, and the cores it uses.

python -m tools.bench.caches [--episodes 1000] [--large 100000]        Linux only
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path

import numpy as np

import data
from sources import open_source
from support import flags, ranks, video
from support.errors import run_main
from support.storage.files import ROOT
from tools.bench.environments import environment


def lerobot_folder(root: Path, episodes: int, frames: int) -> Path:
    """A v2.1 dataset of 512 × 512 H.264, in which every episode is a link to the first."""
    import pyarrow
    import pyarrow.parquet

    features = {"camera": {"dtype": "video"}, "action": {"dtype": "float32"}}
    (root / "meta").mkdir(parents=True)
    (root / "meta/info.json").write_text(json.dumps({"codebase_version": "v2.1", "fps": 5, "features": features}))
    rng = np.random.default_rng(0)
    picture = rng.integers(256, size=(8, 8, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
    video.write_mp4(root / ".video", np.stack([np.roll(picture, t, 1) for t in range(frames)]), 5)
    pyarrow.parquet.write_table(pyarrow.table({"action": rng.random((frames, 7)).tolist()}), root / ".rows")
    for index in range(episodes):
        for folder, suffix, first in (("data/{}", "parquet", ".rows"), ("videos/{}/camera", "mp4", ".video")):
            file = root / folder.format(f"chunk-{index // 1000:03d}") / f"episode_{index:06d}.{suffix}"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.symlink_to(root / first)
    return root


def hdf5_file(path: Path, episodes: int) -> Path:
    import h5py

    with h5py.File(path, "w") as file:
        file["ep_len"] = np.full(episodes, 4)
        file["ep_offset"] = 4 * np.arange(episodes)
        file["pixels"] = np.zeros((4 * episodes, 8, 8, 3), np.uint8)
        file["action"] = np.zeros((4 * episodes, 2))
    return path


def build(name: str, source: Path, cache: Path, side: int) -> None:
    """In a process of its own, for its peak memory. Starting Python is included."""
    command = [sys.executable, str(ROOT / "data.py"), "frames", str(source), f"--cache={cache}"]
    command += [f"--height={side}", f"--width={side}", "--frame_stride=1"]
    began = time.perf_counter()
    process = subprocess.Popen(command, env=environment(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    megabytes = 0.0
    while True:
        ended, status, usage = os.wait4(process.pid, os.WNOHANG)
        if ended:
            break
        # Not its ru_maxrss, which would start from this process's own.
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        if peak:
            megabytes = int(peak[1]) / 1e3
        time.sleep(0.05)
    seconds = time.perf_counter() - began
    assert status == 0, f"caching {source} failed"
    busy = (usage.ru_utime + usage.ru_stime) / seconds
    print(f"{name:<34}{seconds:7.1f} s {megabytes:6.0f} MB   {busy:.1f} of {ranks.cores()} cores", flush=True)


def main() -> None:
    parser = flags.ArgumentParser(__doc__)
    parser.add_argument("--episodes", type=flags.integer(1), default=1000, help="to cache, and then ten times as many")
    parser.add_argument("--large", type=flags.integer(1), default=100_000, help="episodes in the cache that is opened")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for episodes, frames in ((1, 4), (args.episodes, 4), (10 * args.episodes, 4), (8, 200), (8, 2000)):
            source = lerobot_folder(folder / f"{episodes}x{frames}", episodes, frames)
            build(f"{episodes:,} episodes of {frames:,} frames", source, folder / "cache", 64)
        source = hdf5_file(folder / "large.h5", args.large)
        build(f"{args.large:,} episodes in HDF5", source, folder / "cache", 8)
        settings = Namespace(cache=folder / "cache", frame_stride=1, fit="crop", max_episodes=0, min_usable=0.5)
        began = time.perf_counter()
        cache = data.EpisodeCache(open_source(str(source)), settings, (8, 8)).prepare()
        train, _ = data.split([cache], 2)
        print(f"opening it and splitting it: {time.perf_counter() - began:.2f} s")
        source = lerobot_folder(folder / "large", args.large, 4)
        began = time.perf_counter()
        fingerprint = open_source(str(source)).fingerprint
        print(f"fingerprint of as many LeRobot episodes ({fingerprint}): {time.perf_counter() - began:.2f} s")
        rng = np.random.default_rng(0)
        most = 0
        for _ in range(5000):
            window = train.draw(rng)
            window.cache.frames(window.episode)[window.start].sum()
            most = max(most, len(os.listdir("/dev/fd")))
        print(f"most open files, over 5,000 windows: {most}")


if __name__ == "__main__":
    run_main(main)
