"""What release dcacb22 promised its users. Its code is checked out, and run beside today's. These tests stay for good.

The commands and programs here are a user's, written against that release. Never edit them to make a test pass.
"""

import json
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, STAGES, lerobot_v2, losses, numbered, numbers_of, run, run_sh, summary, v2_files, write_video

import sources
from tools.caches import remove

RELEASE = "dcacb22"
TOLERANCE = 1e-5  # by how much a loss, a score or a prediction may differ from the release's

COMMON = "--max_steps 6 --batch_size 4 --grad_accum 2 --eval_batches 1 --log_every 1 --warmup_steps 2 --clip 0.5"
COMMANDS = {
    "tokenizer": "--data world:push:6 arm --H 32 --W 32 --n_latents 4 --d_model 32 --mae_p_max 0.5 --dropout 0.1",
    "ctrlworld": "--data world:push:6 arm --d_model 32 --blocks 1 --video_num_chunks 2 --vae whole/tokenizer/best.pt",
    "jepa": "--data world:tworoom:6 arm --height 16 --width 16 --history_size 2 --eval_episodes 0 --dropout 0.1",
    "moe": "--data world:physics:50 scenes --d_model 32 --d_expert 32 --depth 2 --horizon 2",
}
STOP_AT_STEP_3 = """
import os, signal
from support.run import Run
votes = Run.stop_votes
def signalling(self):
    if self.step == 2:
        os.kill(os.getpid(), signal.SIGTERM)
    return votes(self)
Run.stop_votes = signalling
"""
PREDICT = """
import sys
import torch
from model import Tokenizer
from train_ctrlworld import WorldModel
from train_jepa import JEPA

generator = torch.Generator().manual_seed(0)
pixels = torch.randint(256, (2, 2, 3, 32, 32), dtype=torch.uint8, generator=generator)
actions = torch.rand(2, 3, 4, 10, generator=generator)
tokenizer = Tokenizer.load("whole/tokenizer/best.pt")
world = WorldModel.load("whole/ctrlworld/best.pt")
world.reset(pixels, "push the block to the left")
info = {"pixels": pixels[:, :1, None], "goal": pixels[:, 1:, None]}
predictions = {
    "latents": tokenizer.encode(pixels),
    "frames": tokenizer.decode(tokenizer.encode(pixels)),
    "rollout": world.step(actions.view(2, -1, 2)[:, :12]) / 255,
    "costs": JEPA.load("whole/jepa/best.pt").get_cost(info, actions),
}
torch.save(predictions, sys.argv[1])
"""

pytestmark = pytest.mark.xdist_group("release")  # one worker trains the release's runs
each_trainer = pytest.mark.parametrize("stage", STAGES)


@dataclass
class Release:
    """The release's code, and a user's folder with two datasets, their caches, and a whole run of each trainer."""

    code: Path
    home: Path

    def words(self, stage, out):
        return [*COMMANDS[stage].split(), *COMMON.split(), "--out", out]

    def run(self, script, *words, prelude="", **options):
        """With the release's modules, and none of today's."""
        imports = f"""
import sys
sys.path = [{str(self.code)!r}, *(path for path in sys.path if path not in ("", {str(ROOT)!r}))]
import data
assert data.__file__.startswith({str(self.code)!r})
"""
        return run(self.code / script, *words, prelude=imports + prelude, cwd=self.home, **options)

    def dataset_caches(self):
        files = [file for name in ("arm", "scenes") for file in self.home.glob(f"cache/{name}-*/**/*.*")]
        return {file: file.stat().st_mtime_ns for file in files if file.suffix != ".lock"}


def write_scenes(folder):
    folder.mkdir()
    material = {"mass": 2, "friction": 0.3, "elasticity": 0.8}
    header = {
        "scenario_type": "glide",
        "gravity": {"x": 0, "y": 0},
        "timestep": 0.02,
        "objects": [{"type": "circle", "radius": 25, "material": material}],
    }
    for speed in range(6):
        lines = [header]
        for frame in range(10):
            position = {"x": 200 + speed * frame, "y": 400}
            ball = {"position": position, "velocity": {"x": 50 * speed, "y": 0}, "angle": 0, "angular_velocity": 0}
            lines.append({"frame": frame, "objects": [ball]})
        (folder / f"{speed}.jsonl").write_text("\n".join(map(json.dumps, lines)))


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        pytest.skip(f"commit {RELEASE} is not here: these tests need a git clone with its history")
    release = Release(tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("home"))
    subprocess.run(["tar", "-x", "-C", release.code], input=archive.stdout, check=True)
    lerobot_v2(release.home / "arm", length=40)
    write_scenes(release.home / "scenes")
    for stage in STAGES:
        release.run(f"train_{stage}.py", *release.words(stage, f"whole/{stage}"))
    return release


def assert_same_run(ours, theirs):
    assert len(losses(ours)) == 6
    assert losses(ours) == pytest.approx(losses(theirs), abs=TOLERANCE, rel=0)
    scores = summary(theirs)["eval"]
    assert {name: summary(ours)["eval"][name] for name in scores} == pytest.approx(scores, abs=TOLERANCE, rel=0)


@each_trainer
def test_a_released_run_resumes_under_its_command_with_its_losses_and_its_caches(release, stage):
    words = release.words(stage, f"stopped/{stage}")
    release.run(f"train_{stage}.py", *words, prelude=STOP_AT_STEP_3, status=143)
    caches = release.dataset_caches()
    done = run(f"train_{stage}.py", *words, cwd=release.home)
    assert "step 3" in done.text
    assert_same_run(release.home / "stopped" / stage, release.home / "whole" / stage)
    assert len(caches) > 20
    assert release.dataset_caches() == caches


@each_trainer
def test_a_released_config_gives_the_released_curve(release, stage):
    words = [
        "--config",
        f"whole/{stage}/config.json",
        *(["--reader=3"] if stage != "moe" else []),
    ]  # CHANGELOG.md's step
    run(f"train_{stage}.py", *words, "--out", f"again/{stage}", cwd=release.home)
    assert_same_run(release.home / "again" / stage, release.home / "whole" / stage)


def test_a_released_cache_is_kept_where_it_is_right_and_read_again_where_it_is_not(release, cached, capsys):
    """That release showed a mirrored clip upside down."""
    frames = [numbered(n) for n in range(1, 5)]
    write_video(release.home / "clips/a.mov", frames)
    write_video(release.home / "clips/b.mov", frames, mirrored=True)
    release.run("data.py", "frames", "clips", "--H=32", "--W=32", "--frame_stride=1")
    cache = cached(release.home / "clips", cache=release.home / "cache")
    assert [bool(file) for file in cache.index["borrowed"]] == [True, False]
    assert [numbers_of(cache.frames(episode)[:, 0]) for episode in range(2)] == [[1, 2, 3, 4]] * 2
    assert "1 episodes differ" in capsys.readouterr().out
    assert not remove(cache.released.folder)  # it is in use


def test_a_released_run_on_a_dataset_with_gaps_keeps_its_split_and_survives_a_stray_file(release):
    root = lerobot_v2(release.home / "gaps", episodes=7)
    for file in v2_files(root, 0):
        file.unlink()
    words = [*release.words("tokenizer", "gaps-run"), "--data", "gaps"]
    release.run("train_tokenizer.py", *words, "--max_steps=2")
    (root / "meta/stats.json").write_text("{}")
    run("train_tokenizer.py", *words, cwd=release.home)
    [record] = json.loads(torch.load(release.home / "gaps-run/latest.pt")["identity"]["episodes"])
    assert [name for name, _, is_held_out in record if is_held_out] == ["episode_000005"]  # the fifth that is there


def test_a_data_source_from_the_released_manual_still_gets_its_files(release, tmp_path, cached, monkeypatch):
    recipe = (release.code / "docs/hacking.md").read_text().split("## A new data source")[1]
    names = {}
    exec(recipe.split("```python")[1].split("```")[0], names)
    formats = [sources.LeRobot, sources.CtrlWorld, sources.Hdf5, sources.Shards, sources.Scenes, sources.Videos]
    monkeypatch.setattr(sources, "FORMATS", [*formats, names["Npz"]])
    (tmp_path / "d").mkdir()
    np.savez(tmp_path / "d/0", frames=[numbered(n) for n in range(4)], actions=np.ones((4, 2)))
    cache = cached(tmp_path / "d")
    assert (cache.source.cameras, numbers_of(cache.frames(0)[:, 0])) == (["front"], [0, 1, 2, 3])


def test_released_checkpoints_load_and_predict_the_same(release):
    program = release.home / "predict.py"
    program.write_text(PREDICT)
    release.run(program, "theirs.pt")
    run(program, "ours.pt", cwd=release.home)
    ours = torch.load(release.home / "ours.pt")
    theirs = torch.load(release.home / "theirs.pt")
    torch.testing.assert_close(ours, theirs, atol=TOLERANCE, rtol=0)


def test_a_released_physics_model_continues_a_scene_in_the_same_way(release):
    words = ["--eval_only", "--resume", "whole/moe/best.pt", "--prompt", "scenes/3.jsonl", "--prompt_frames", "4"]
    release.run("train_moe.py", *words, "--out", "their-prompt")
    run("train_moe.py", *words, "--out", "our-prompt", cwd=release.home)
    ours = (release.home / "our-prompt/eval/samples/3.jsonl").read_text()
    assert ours == (release.home / "their-prompt/eval/samples/3.jsonl").read_text()


@each_trainer
def test_a_copy_of_a_released_trainer_trains_resumes_and_evaluates_on_todays_tree(release, stage):
    copy = shutil.copy(release.code / f"train_{stage}.py", release.home / f"my_{stage}.py")
    out = release.home / "copies" / stage
    run(copy, *release.words(stage, out), prelude=STOP_AT_STEP_3, cwd=release.home, status=143)
    run(copy, *release.words(stage, out), cwd=release.home)
    assert_same_run(out, release.home / "whole" / stage)
    run(copy, "--eval_only", "--out", out, cwd=release.home)
    assert summary(out / "eval")["eval"] == summary(out)["eval"]
    assert "--batch_size" in run(copy, "--help", cwd=release.home).text


def test_run_sh_gives_a_copy_of_the_released_world_model_its_tokenizer_and_plays_it(release, tmp_path):
    shutil.copy(release.code / "train_ctrlworld.py", tmp_path / "mine.py")
    run_sh("mine.py", "--smoke", cwd=tmp_path)
    assert summary(tmp_path / "out/tokenizer-smoke")["status"] == "done"
    assert summary(tmp_path / "out/mine-smoke")["status"] == "done"
    (tmp_path / "p.py").write_text("def act(frames, instruction): return [1, 0]")
    run("tools/policy.py", "p.py:act", "out/mine-smoke", "--frames=2", cwd=tmp_path)
    assert (tmp_path / "out/mine-smoke/policy/act_0.mp4").exists()
