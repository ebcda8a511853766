"""Policy and the benchmarks, used as a user would."""

import json
import os

import av
import pytest
from helpers import PEERS, ROOT, peer_python, run, run_sh


def test_a_users_policy_runs_inside_the_model(world_model, tmp_path):
    (tmp_path / "p.py").write_text("""
def act(frames, instruction):
    assert frames.shape == (2, 3, 32, 32) and instruction.startswith("push")
    return [[1, 0]] * 3
def wrong(frames, instruction):
    return [1, 2, 3]
""")
    run_sh("policy", "p.py:act", "--frames=5", "--out=videos", cwd=tmp_path, OUTPUT_DIR=world_model.parent)
    with av.open(str(tmp_path / "videos/act_0.mp4")) as file:
        assert file.streams.video[0].frames == 6
    run("tools/policy.py", "p.py:wrong", world_model, cwd=tmp_path, status=2).refused("finite actions (n, 2)")
    run("tools/policy.py", "p.py:act", cwd=tmp_path, status=2).refused("there is no world model")


def test_the_benchmark_saves_the_median_ratio_and_the_range_of_the_rounds(tmp_path):
    """The two sides really run. Their rates are replaced, since real ones cannot be known beforehand."""
    known_rates = """
import json
rates = iter([6.0, 2.0, 4.0, 4.0, 16.0, 2.0])  # ours and the peer's, in turn
loads = json.loads
def replacing(text):
    value = loads(text)
    return next(rates) if isinstance(value, float) and value > 0 else value
json.loads = replacing
"""
    words = ["muon_step", "--rounds=3", "--seconds=0", "--json=r.json"]
    run("tools/bench/__main__.py", *words, prelude=known_rates, cwd=tmp_path)
    result = json.loads((tmp_path / "r.json").read_text())["muon_step"]
    assert (result["low"], result["ratio"], result["high"]) == (1, 3, 8)
    assert (result["ours"], result["peer"]) == (6, 2)
    assert result["matched"]
    assert len(set(result["flops"])) == len(set(result["iterates_in"])) == 1


@pytest.mark.parametrize("key, peer", [("tokenizer_step", "dreamer4"), ("moe_step", "transformers")])
def test_the_two_sides_of_a_step_benchmark_have_the_same_size(key, peer, tmp_path):
    peer_python(peer)
    words = [key, "--rounds=1", "--seconds=0", "--json=r.json", "--data=world:push:6", "--peers", PEERS]
    assert "NOT like for like" not in run("tools/bench/__main__.py", *words, cwd=tmp_path).text
    result = json.loads((tmp_path / "r.json").read_text())[key]
    for ours, theirs in (result["parameters"], result["flops"]):
        assert ours > 100_000 and theirs == pytest.approx(ours, rel=0.1)


def test_a_short_soak_ends_with_the_same_bits():
    env = {"PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT)])}
    assert "are the same" in run("tools/soak.py", "--kills=1", env=env).text
