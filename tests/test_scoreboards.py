"""The two public protocols on Push-T. Those that need stable-worldmodel's simulator skip without that peer."""

import json
import math
import subprocess

import numpy as np
import pytest
from helpers import PEERS, ROOT, SHARED, peer_python, real_data, run

from tools.bench import pusht_data

ZARR = SHARED / "zarr/pusht_cchi_v7_replay.zarr"
BENCH = "tools/bench/__main__.py"


def test_a_place_is_carried_along_with_the_block():
    then = np.array([100, 100, 0.0])
    now = np.array([300, 200, math.pi / 2])
    assert pusht_data.carried(np.array([110, 100]), then, now) == pytest.approx([300, 210])


def test_other_data_are_refused_before_a_peer_is_installed(tmp_path):
    run(BENCH, "pusht_planning", "--data=world:tworoom:2", "--peers=peers", status=2, cwd=tmp_path).refused("Push-T")
    assert not (tmp_path / "peers").exists()


@real_data
def test_a_clean_replay_follows_the_person_and_a_noisy_one_does_not():
    script = f"""
import numpy as np
from tools.bench import pusht_data
for seed in (0, 1):
    gaps = []
    for demo in pusht_data.demos_in({str(ZARR)!r})[:9]:
        states = pusht_data.replay(demo, seed, 224)["state"]
        gaps.append(np.abs(states[:, :2] - demo.states[: len(states), :2]).mean())
    print(np.median(gaps))
"""
    done = subprocess.run([peer_python("scoreboards"), "-c", script], cwd=ROOT, capture_output=True, text=True)
    clean, noisy = map(float, done.stdout.split()[-2:])
    assert clean < 1 and noisy > 5


@real_data
@pytest.mark.parametrize("key, score", [("pusht_planning", "success"), ("pusht_prediction", "psnr")])
def test_a_protocol_runs_whole_and_trains_on_no_test_demonstration(key, score, tmp_path):
    peer_python("scoreboards")
    words = ["--data", ZARR, "--effort=0.001", "--test_cases=2", "--peers", PEERS, "--json=scores.json"]
    run(BENCH, key, *words, "--lpips_weights", SHARED / "lpips/alexnet_features.pt", cwd=tmp_path)
    result = json.loads((tmp_path / "scores.json").read_text())[key]
    assert result[score] >= 0 and {f"{score}_copy", f"{score}_random"} & result.keys()
    last_digits = {side: {file.stem[7] for file in tmp_path.rglob(f"{side}/demo_*.npz")} for side in ("train", "val")}
    assert last_digits == {"train": set("01235678"), "val": {"9"}}
