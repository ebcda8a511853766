"""A dataset is added to, pruned, moved and mended while its caches and its runs go on."""

import errno
import json
import os
import shutil
from argparse import Namespace

import numpy as np
import pytest
import torch
from helpers import lerobot_v2, lerobot_v3, losses, numbered, run, v2_files, write_hdf5, write_parquet, write_video
from released.make import write_scenes

import data
from sources import clips
from sources.caches.episodes import EpisodeCache
from support import checkpoints, resume
from support.checkpoints import Checkpoint
from support.errors import InputError
from support.frozen.codecs import TokenizerCodec
from support.storage import store
from train_tokenizer import Tokenizer


@pytest.fixture
def written(monkeypatch):
    """The episodes that are decoded, and not reused."""
    items = []
    write = EpisodeCache.write
    monkeypatch.setattr(EpisodeCache, "write", lambda self, item, add: (items.append(item), write(self, item, add))[1])
    return items


def delete(root, episode):
    for file in v2_files(root, episode):
        file.unlink()


def held_out_names(cache):
    return [name for name, is_held_out in zip(cache.names, cache.held_out()) if is_held_out]


def flat_file(path, episodes):
    numbers = np.concatenate([8 * episode + np.arange(8) for episode in episodes])
    write_hdf5(path, np.stack([numbered(n) for n in numbers]), numbers[:, None] / 10, [8] * len(episodes))
    return path


def resumed(before, now, **flags):
    """The facts of a run on the cache `before`, as the same run takes them up on `now`."""
    args = Namespace(**{"out": "o", "eval_only": False} | flags)
    first = resume.Identity(None, args)
    first.record_sources([before.source])
    first.record_caches([before])
    second = resume.Identity(Checkpoint("any", 1, {}, {}, identity=first.facts), args)
    second.record_sources([now.source])
    second.record_caches([now])


def test_deleting_an_episode_moves_no_other_into_the_held_out_set(tmp_path, cached):
    root = lerobot_v2(tmp_path / "d", 16, length=4)
    delete(root, 1)
    assert held_out_names(cached(root)) == ["episode_000004", "episode_000014"]
    for number in (0, 2, 3, 4, 5, 6):
        write_video(tmp_path / f"v/take_{number}/cam1.mp4", [numbered(number)] * 2)
    assert held_out_names(cached(tmp_path / "v")) == ["take_4/cam1.mp4"]


def test_a_run_keeps_its_split_even_when_a_tool_renumbers_the_episodes(tmp_path, cached):
    before = cached(flat_file(tmp_path / "a.h5", range(8)))
    now = cached(flat_file(tmp_path / "b.h5", [0, 2, 3, 4, 5, 6, 7, 8]))
    with pytest.raises(
        InputError, match=r"1 added \(episode_000007\); 1 removed.*episode_000001.*--accept_data_changes"
    ):
        resumed(before, now)
    resumed(before, now, accept_data_changes=True)
    assert held_out_names(now) == ["episode_000003"]  # which was episode 4


CHANGES = {
    "pixels": lambda root: write_video(v2_files(root, 2)[1], [numbered(200 + n) for n in range(20)]),
    "actions": lambda root: write_parquet(v2_files(root, 2)[0], action=[[1.0, 2]] * 20, task_index=[0] * 20),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_episode_is_named_and_alone_decoded_again(tmp_path, cached, written, change):
    root = lerobot_v2(tmp_path / "d")
    before = cached(root)
    CHANGES[change](root)
    with pytest.raises(InputError, match=r"1 changed \(episode_000002\)"):
        resumed(before, cached(root))
    assert written[5:] == [2]


def test_a_changed_scene_is_named(tmp_path):
    def cache():
        args = Namespace(cache=tmp_path / "cache", max_episodes=0, min_usable=0)
        return data.SceneCache(data.open_source(str(tmp_path / "s")), args).prepare()

    write_scenes(tmp_path / "s")
    before = cache()
    (tmp_path / "s/3.jsonl").write_text((tmp_path / "s/3.jsonl").read_text().replace("400", "401"))
    (tmp_path / "s/0.jsonl").unlink()
    now = cache()
    assert sorted(now.reused) == [0, 1, 3, 4]
    assert np.array_equal(now.scene(0).states, before.scene(1).states)
    with pytest.raises(InputError, match=r"1 removed.*0.jsonl.*1 changed \(3.jsonl\)"):
        resumed(before, now)


def test_deleting_a_scene_moves_no_other_into_the_held_out_set(tmp_path):
    write_scenes(tmp_path / "s")
    scene = (tmp_path / "s/0.jsonl").read_text()
    (tmp_path / "d").mkdir()
    for number in range(16):
        (tmp_path / f"d/scene_{number}.jsonl").write_text(scene)
    args = Namespace(cache=tmp_path / "cache", max_episodes=0, min_usable=0)
    before = data.SceneCache(data.open_source(str(tmp_path / "d")), args).prepare()
    assert np.array_equal(before.held_out(), before.held_out_by_place())
    (tmp_path / "d/scene_1.jsonl").unlink()
    now = data.SceneCache(data.open_source(str(tmp_path / "d")), args).prepare()
    assert held_out_names(now) == held_out_names(before) == ["scene_4.jsonl", "scene_14.jsonl"]


HARMLESS = {
    "moved": lambda root: root.rename(root.with_name("elsewhere")),
    "copied": lambda root: shutil.copytree(root, root.with_name("copy"), copy_function=shutil.copy),
    "chmod": lambda root: [path.chmod(0o555) for path in root.rglob("*")] and root,
    "stats.json": lambda root: (root / "meta/stats.json").write_text("{}") and root,
}


@pytest.mark.parametrize("change", HARMLESS)
def test_what_changes_no_episode_costs_no_decoding_and_blocks_no_resume(tmp_path, cached, written, tokenizer, change):
    codec = TokenizerCodec(Tokenizer.load(tokenizer), torch.device("cpu"))
    root = lerobot_v2(tmp_path / "d", 3)
    before = cached(root, codec=codec)
    now = cached(HARMLESS[change](root), codec=codec)
    resumed(before, now)
    assert len(written) == 3
    assert os.path.samefile(before.file(2), now.file(2))


@pytest.mark.parametrize("kind", ["v2", "hdf5"])
def test_only_an_added_episode_is_decoded(tmp_path, cached, written, kind):
    def make(episodes):
        return (
            lerobot_v2(tmp_path / "d", episodes)
            if kind == "v2"
            else flat_file(tmp_path / f"{episodes}.h5", range(episodes))
        )

    cached(make(4))
    cached(make(5))
    assert written[4:] == [4]


@pytest.mark.parametrize(
    "fault", [OSError(errno.EIO, "Input/output error"), PermissionError(13, "Permission denied"), MemoryError()]
)
@pytest.mark.parametrize("where", ["open_input", "as_shown"])
def test_a_failed_read_is_never_remembered(tmp_path, cached, monkeypatch, fault, where):
    def failing(*words):
        raise fault

    root = lerobot_v2(tmp_path / "d", 2)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="cannot be read just now.*Running again"):
        patch.setattr(clips, where, failing)
        cached(root)
    assert len(cached(root).lengths) == 2


def test_a_read_that_fails_once_in_any_way_is_tried_again(tmp_path, cached, monkeypatch):
    faults = [InputError("is damaged")]
    as_shown = clips.as_shown

    def flaky(*words):
        if faults:
            raise faults.pop()
        return as_shown(*words)

    monkeypatch.setattr(clips, "as_shown", flaky)
    assert len(cached(lerobot_v2(tmp_path / "d", 1)).lengths) == 1


def test_a_world_model_goes_on_after_its_data_change_and_plays_after_they_move(train, tmp_path):
    root = lerobot_v2(tmp_path / "d", 7)
    train("ctrlworld", tmp_path / "w", "--data", root, "--max_steps=2")
    lerobot_v2(root, 8)
    delete(root, 0)
    train("ctrlworld", tmp_path / "w", "--data", root, status=2).refused("1 added (episode_000007); 1 removed")
    train("ctrlworld", tmp_path / "w", "--data", root, "--accept_data_changes")
    [record] = json.loads(checkpoints.load(tmp_path / "w/latest.pt").identity["episodes"])
    assert [name for name, _, is_held_out in record if is_held_out] == ["episode_000004"]

    delete(root, 1)
    root.rename(tmp_path / "moved")
    (tmp_path / "p.py").write_text(
        "def act(frames, _):\n    print('shows', frames[0, 0, 24, 0] // 16)\n    return [1, 0]"
    )
    run("tools/policy.py", "p.py:act", "w", cwd=tmp_path, status=2).refused("if the dataset has moved, give --data")
    assert "shows 5" in run("tools/policy.py", "p.py:act", "w", "--frames=1", "--data=moved", cwd=tmp_path).text


def test_latents_made_ahead_are_enough_to_train_from_a_read_only_cache(train, tokenizer, tmp_path):
    root = lerobot_v2(tmp_path / "d")
    run("data.py", "latents", root, "--vae", tokenizer, "--cache", tmp_path / "c")
    read_only = f"""
import os, sys
def refuse(event, words):
    is_write = event in ("os.mkdir", "os.utime") or (event == "open" and words[2] & (os.O_WRONLY | os.O_RDWR))
    if is_write and (str(words[0]) + "/").startswith({str(tmp_path / "c") + "/"!r}):
        raise OSError(30, "Read-only file system")
sys.addaudithook(refuse)
"""
    train("ctrlworld", tmp_path / "w", "--data", root, "--cache", tmp_path / "c", "--max_steps=1", prelude=read_only)
    assert len(list((tmp_path / "c").iterdir())) == 1


def test_unused_caches_are_listed_and_removed_but_none_that_a_job_holds(tmp_path, cached):
    root = lerobot_v2(tmp_path / "d", 2)
    stale = cached(root).folder
    held = cached(root, (16, 16)).folder
    lerobot_v2(root, 3)
    current = cached(root)
    store.in_use.pop(stale).close()
    (tmp_path / "cache/notes").mkdir()
    assert "--remove deletes the 2 unused" in run("data.py", "caches", cwd=tmp_path).text
    assert "a running job is using it" in run("data.py", "caches", "--remove", cwd=tmp_path).text
    assert set((tmp_path / "cache").iterdir()) == {held, current.folder, tmp_path / "cache/notes"}
    assert current.open()


def test_an_instructions_control_characters_do_not_reach_the_terminal(tmp_path):
    root = lerobot_v2(tmp_path / "d\x1b[1m", 1)
    (root / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": "a\x1b[2J\x9b\x07\nb"}))
    assert "a\\x1b[2J\\x9b\\x07\\nb" in run("data.py", "check", root).text
    assert "\x1b" not in run("data.py", "check", root / "absent", status=2).text


# --------------------------------------------------------------------------------------------------------- streaming


@pytest.mark.parametrize("kind", ["v2", "v3", "videos", "hdf5"])
def test_streamed_frames_are_the_cached_ones(tmp_path, cached, kind):
    write_video(tmp_path / "videos/a.avi", [numbered(n) for n in range(30)])
    write_video(tmp_path / "videos/b.mov", [numbered(n) for n in range(30)], rotation=90)
    lerobot_v2(tmp_path / "v2", 2, cameras=("a", "b"))
    lerobot_v3(tmp_path / "v3", [20, 31])
    (tmp_path / "hdf5").mkdir()
    flat_file(tmp_path / "hdf5/a.h5", range(2))
    whole = cached(tmp_path / kind, (24, 16), frame_stride=0)
    streamed = cached(tmp_path / kind, (24, 16), frame_stride=0, stream_frames=True)
    assert streamed.signatures == whole.signatures
    assert max(streamed.index["bytes"]) < 2500
    for episode in (1, 0):
        assert streamed.frames(episode).shape == whole.frames(episode).shape
        for key in (3, slice(1, 3), (slice(2, None), 0), (0, 0), np.array([3, 0, 0]), (slice(None), -1)):
            assert np.array_equal(streamed.frames(episode)[key], whole.frames(episode)[key])


@pytest.mark.parametrize("stage", ["tokenizer", "jepa"])
def test_a_streamed_run_has_the_losses_of_a_cached_one(train, tmp_path, stage):
    words = ["--data", lerobot_v2(tmp_path / "d", length=40), "--max_steps=3"]
    train(stage, tmp_path / "a", *words)
    train(stage, tmp_path / "b", *words, "--stream_frames", "--num_workers=2")
    assert losses(tmp_path / "a") == losses(tmp_path / "b")
