"""docs/clone.py and docs/improve.py, on an expert's pushes and the demo model."""

import json
import os
import subprocess
import sys

import numpy as np
from helpers import ROOT, run

from parts.episodes import episodes
from support.policies import named_in_file

DATA = "world:push_demos:30"


def test_a_barely_trained_policy_comes_nearer_to_the_expert_and_no_file_is_written_over(tmp_path, cache_dir):
    env = os.environ | {"PYTHONPATH": str(ROOT), "CACHE_DIR": str(cache_dir)}

    def status(script, *words):
        return subprocess.run([sys.executable, ROOT / "docs" / script, DATA, *words], cwd=tmp_path, env=env).returncode

    assert status("clone.py", "--episodes=2", "--steps=5", "--out=cloned.pt") == 0
    assert status("clone.py", "--out=cloned.pt") == status("clone.py", "--out=absent/a.pt") == 2
    words = ["--world=demo", "--init=cloned.pt", "--steps=300", "--imagined=27", "--out=improved.pt"]
    assert status("improve.py", *words) == 0

    specs = [f"{ROOT}/docs/clone.py:load:{tmp_path / name}.pt" for name in ("cloned", "improved")]
    episode = next(episodes(DATA, size=64, cache=cache_dir))
    errors = []
    for policy in map(named_in_file, specs):
        actions = [policy.act(frames, "", state)[0] for frames, state in zip(episode.frames[:-1], episode.state)]
        errors.append(np.square(actions - episode.actions).mean())
    assert errors[1] < errors[0] / 2
    run(
        "tools/policy.py",
        *specs,
        "demo",
        "--episodes=2",
        "--frames=2",
        "--cache",
        cache_dir,
        "--json=s.json",
        cwd=tmp_path,
    )
    assert [row["share_outside"] for row in json.loads((tmp_path / "s.json").read_text())["policies"]] == [0, 0]
