"""Datasets as people have them: every format, every way of saving them, and every way that they break."""

import io
import json
import os
import shutil
import struct
import subprocess
import zlib

import h5py
import numpy as np
import pytest
import torch
from helpers import (
    SHARED,
    assert_aligned,
    check,
    contents,
    lerobot_v2,
    lerobot_v3,
    numbered,
    numbers_of,
    peer_python,
    real_data,
    run,
    v2_files,
    write_info,
    write_parquet,
    write_video,
)
from PIL import Image

from sources import open_source
from support.errors import InputError

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


REAL = {
    "lerobot/cr5_v21_av1": (16, 3648, 1, 7),
    "lerobot/gr1_sim_v20": (5, 2096, 1, 44),
    "lerobot/droid_v30_slice": (1, 722, 1, 2),
    "droid_ctrlworld": (11, 854, 3, 7),
    "hdf5/tworoom_v005.h5": (20, 945, 1, 2),
    "hdf5/pusht_v005.h5": (20, 820, 1, 2),
    "hdf5/tworoom_v011.h5": (6, 168, 1, 2),
    "videos": (7, 420, 1, 0),
    "physics": (31, 320, 0, 0),
}


@real_data
@pytest.mark.parametrize("name", REAL)
def test_real_datasets_give_their_counts_and_feed_their_trainers(name, tmp_path, tokenizer):
    found = json.loads(run("data.py", "check", SHARED / name, "--json").text.splitlines()[0])
    assert (found["episodes"], found["frames"], len(found["cameras"]), found["action_dim"]) == REAL[name]
    assert found["skipped"] == []
    stages = ["moe"] if name == "physics" else ["tokenizer", "ctrlworld", "jepa"][: 3 if found["action_dim"] else 1]
    for stage in stages:
        few = ["--max_episodes=2"] if "lerobot" in name else []
        assert "WARNING" not in run(f"train_{stage}.py", "--data", SHARED / name, "--smoke", *few, cwd=tmp_path).text


def test_a_v3_dataset_that_lerobot_wrote_reads_as_lerobot_reads_it(tmp_path, cached):
    script = """
import sys, numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset
root, kinds = sys.argv[1] + "/d", {"left": "video", "right": "video", "still": "image"}
features = {k: {"dtype": v, "shape": (64, 64, 3), "names": ["height", "width", "channels"]} for k, v in kinds.items()}
dataset = LeRobotDataset.create("a/b", 30, features | {"action": {"dtype": "float32", "shape": (2,), "names": None}}, root)
dataset.meta.update_chunk_settings(video_files_size_in_mb=0.03)
n, rng = 0, np.random.default_rng(0)
for episode in range(12):
    for _ in range(13 + episode):
        frame = np.empty((64, 64, 3), np.uint8)
        frame[:32], frame[32:] = n % 16 * 16 + 8, n // 16 * 16 + 8
        busy = frame.copy()
        busy[:, :16] = rng.integers(256, size=(64, 16, 3))  # so that this camera's files fill sooner
        dataset.add_frame({"left": frame, "right": busy, "still": frame, "action": np.float32([n, -n]), "task": f"t{episode % 3}"})
        n += 1
    dataset.save_episode(parallel_encoding=False)
dataset.finalize()
rows = list(LeRobotDataset("a/b", root, video_backend="pyav"))
frames = np.array([[(row[k] * 255).round().byte().numpy() for k in kinds] for row in rows])
np.savez(sys.argv[1] + "/read", frames=frames, actions=[row["action"] for row in rows], tasks=[row["task"] for row in rows])
"""  # noqa: E501
    done = subprocess.run([peer_python("lerobot"), "-c", script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    theirs = np.load(tmp_path / "read.npz")
    cache = cached(tmp_path / "d", (64, 64))
    assert 1 <= len(list(tmp_path.glob("d/videos/left/*/*"))) < len(list(tmp_path.glob("d/videos/right/*/*")))
    assert_aligned(cache, range(13, 25))
    ours = np.concatenate([cache.frames(e) for e in range(12)])
    starts = np.cumsum([0, *range(13, 24)])
    assert numbers_of(ours) == numbers_of(theirs["frames"])
    assert np.abs(ours.astype(int) - theirs["frames"]).mean() < 0.5
    for episode, start in enumerate(starts):
        assert np.array_equal(cache.actions(episode)[1:, 0], theirs["actions"][start : start + 12 + episode])
        assert cache.index["instruction"][episode] == theirs["tasks"][start]


def test_late_episodes_of_a_long_video_start_on_their_own_frame(tmp_path, cached):
    """huggingface/lerobot 3177."""
    lengths = [7 + index % 5 for index in range(27)]
    assert_aligned(cached(lerobot_v3(tmp_path / "d", lengths)), lengths)


def test_jitter_and_drift_in_time_stamps_do_not_matter(tmp_path, cached):
    """huggingface/lerobot 933. The episodes' lengths add up to the video's, which leaves no doubt."""
    times = np.cumsum(np.random.default_rng(0).integers(70, 170, 60)).tolist()
    assert_aligned(cached(lerobot_v3(tmp_path / "d", [20] * 3, times=times)), [20] * 3)


@pytest.mark.parametrize("frames, lengths, skipped", [(59, [20, 20, 19], 0), (50, [20, 20], 1), (40, [20, 20], 1)])
def test_a_range_past_the_videos_end_is_trimmed_or_skipped(tmp_path, cached, frames, lengths, skipped):
    """huggingface/lerobot 2627."""
    root = lerobot_v3(tmp_path / "d", [20] * 3, frames)
    assert_aligned(cached(root), lengths)
    assert len(check(root)["skipped"]) == skipped
    assert any("trimmed" in note for note in check(root)["notes"]) != skipped


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


DAMAGE = {
    "cut short": cut,
    "is empty": lambda path: path.write_bytes(b""),
    "is missing": lambda path: path.unlink(),
    "Git LFS pointer": lambda path: path.write_bytes(LFS),
    "No such file": lambda path: (path.unlink(), path.symlink_to("gone")),
}


@pytest.mark.parametrize("kind", [0, 1], ids=["parquet", "video"])
@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_file_is_named_and_skipped_before_training(tmp_path, cached, capsys, kind, cause):
    """huggingface/lerobot 2814 and LightwheelAI/leisaac 129."""
    root = lerobot_v2(tmp_path / "d")
    DAMAGE[cause](v2_files(root, 2)[kind])
    [reason] = check(root)["skipped"]
    assert reason.startswith("episode_000002")
    assert cause in reason
    assert cached(root).index["item"] == [0, 1, 3, 4]
    assert reason in capsys.readouterr().out


@pytest.mark.parametrize(
    "actions", [[[np.nan, 0]] * 20, [[1e300, 0]] * 20, [[0.0]] + [[0.0, 0]] * 19, [[0.0] * 3] * 20, [["a", "b"]] * 20]
)
def test_actions_that_cannot_be_used_skip_their_episode(tmp_path, cached, actions):
    root = lerobot_v2(tmp_path / "d")
    write_parquet(v2_files(root, 1)[0], action=actions)
    assert cached(root).index["item"] == [0, 2, 3, 4]
    assert "action" in check(root)["skipped"][0]


def test_a_mostly_unusable_dataset_is_an_error(tmp_path):
    root = lerobot_v2(tmp_path / "d")
    for episode in range(3):
        v2_files(root, episode)[1].write_bytes(LFS)
    run("data.py", "check", root, status=2).refused("only 2 of 5", "git lfs pull")
    run("train_tokenizer.py", "--data", root, cwd=tmp_path, status=2).refused("only 2 of 5", "--min_usable")


def rewrite_text(root, change):
    for file in root.glob("meta/*"):
        file.write_bytes(change(file.read_text()))


def as_symlinks(root):
    for index, file in enumerate([file for file in root.rglob("*") if file.is_file()]):
        file.symlink_to(os.path.relpath(file.rename(root.parent.parent / f"blob{index}"), file.parent))


def with_litter(root):
    for file in list(root.rglob("*")):
        (file.parent / f"._{file.name}").write_bytes(b"\0\5\26\7")
        (file.parent / ".DS_Store").write_bytes(b"\0")


SAVED_AS = {
    "bom": lambda root: rewrite_text(root, lambda text: text.encode("utf-8-sig")),
    "utf-16": lambda root: rewrite_text(root, lambda text: text.encode("utf-16")),
    "crlf and blank lines": lambda root: rewrite_text(root, lambda text: text.replace("\n", "\r\n \r\n").encode()),
    "upper case": lambda root: [f.rename(f.with_suffix(f.suffix.upper())) for f in list(root.rglob("episode_*"))],
    "dtypes in capitals": lambda root: rewrite_text(root, lambda text: text.replace('"video"', '" VIDEO"').encode()),
    "litter": with_litter,
    "symlinks": as_symlinks,
    "a link to itself": lambda root: (root / "videos/loop").symlink_to(root),
    "read-only": lambda root: [path.chmod(0o555) for path in [root, *root.rglob("*")]],
    "float64": lambda root: lerobot_v2(root, dtype=np.float64),
    "integers": lambda root: lerobot_v2(root, dtype=np.int64),
    "other chunks": lambda root: (root / "data/chunk-000").rename(root / "data/chunk-007"),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_files_as_people_save_them_give_the_same_episodes(tmp_path, cached, way):
    root = lerobot_v2(tmp_path / "Zoë's données" / "d $(x) {y}")
    SAVED_AS[way](root)
    before = open_source(str(root)).fingerprint, sorted(os.walk(root))
    cache = cached(root.parent)  # the folder above it will do
    assert_aligned(cache, [20] * 5)
    assert set(cache.index["instruction"]) == {"déplace l'objet"}
    assert (open_source(str(root)).fingerprint, sorted(os.walk(root))) == before


def test_a_real_choice_is_refused_with_its_candidates(tmp_path):
    root = lerobot_v2(tmp_path / "a", cameras=("images.top", "images.wrist"))
    shutil.copytree(root, tmp_path / "b")
    run("data.py", "check", tmp_path, status=2).refused("--data", str(tmp_path / "a"), str(tmp_path / "b"))
    run("data.py", "check", root, "--cameras=side", status=2).refused("--cameras", "images.top, images.wrist")
    assert check(root, cameras=["wrist"])["cameras"] == ["images.wrist"]
    write_info(root, "v2.1", ["images.top"], **{f"action.{name}": {"dtype": "float32"} for name in ("joints", "pose")})
    run("train_jepa.py", "--data", root, status=2).refused("--action_keys", "action.joints, action.pose")
    assert check(root)["episodes"] == 5  # the tokenizer needs none


def test_plain_video_of_every_sort(tmp_path, cached):
    root = tmp_path / "v"
    frames = [numbered(n, 48, 48) for n in range(12)]
    write_video(root / "pour/a.MP4", frames, pix_fmt="gray")
    write_video(root / "pour/b.webm", frames, "libvpx-vp9")
    write_video(root / "stir/portrait.mov", [numbered(n, 96, 32) for n in range(12)])
    write_video(root / "stir/turned.mp4", [np.rot90(frame, -1).copy() for frame in frames], rotation=90)
    (root / "wipe/take").mkdir(parents=True)
    for number, frame in enumerate(frames):
        Image.fromarray(frame).convert("RGBA" if number % 2 else "L").save(root / f"wipe/take/f{number}.PNG")
    cache = cached(root)
    assert cache.index["task"] == ["pour", "pour", "stir", "stir", "wipe"]
    assert [frames for frames, _, _ in contents(cache)] == [list(range(12))] * 5


@pytest.mark.parametrize("fit, shape", [("crop", (16, 16)), ("pad", (8, 8)), ("stretch", (8, 16))])
def test_a_square_stays_square_unless_stretching_is_asked_for(tmp_path, cached, capsys, fit, shape):
    frame = np.zeros((128, 64, 3), np.uint8)
    frame[48:80, 16:48] = 255
    write_video(tmp_path / "a.mp4", [frame] * 3)
    white = cached(tmp_path / "a.mp4", fit=fit).frames(0)[0, 0, 0] > 128
    assert (white.any(1).sum(), white.any(0).sum()) == shape
    assert f"--fit {fit}" in capsys.readouterr().out


def test_shards_at_their_own_size_are_read_in_place(tmp_path, cached):
    (tmp_path / "s/walk").mkdir(parents=True)
    frames = torch.tensor(np.stack([numbered(n) for n in range(50)])).permute(0, 3, 1, 2).contiguous()
    torch.save({"frames": frames}, tmp_path / "s/walk/walk_shard0000.pt")
    own = cached(tmp_path / "s", frame_stride=2)
    resized = cached(tmp_path / "s", (16, 16), frame_stride=2)
    assert contents(own) == contents(resized)
    assert contents(own)[0][0] == list(range(0, 50, 2))
    assert own.index["bytes"][0] < 2000 < resized.index["bytes"][0]


def ctrlworld_folder(root, **changes):
    for number, split in enumerate(["train", "val"]):
        write_video(root / f"videos/{number}.mp4", [numbered(n) for n in range(6)])
        note = {"texts": [""], "video_length": 6, "videos": [{"video_path": f"videos/{number}.mp4"}]}
        note |= {"actions": [[n] * (2 + number) for n in range(6)], "embodiment_id": number} | (
            changes if number else {}
        )
        (root / "annotation" / split).mkdir(parents=True)
        (root / f"annotation/{split}/{number}.json").write_text(json.dumps(note))
    return root


def test_ctrlworld_folders_keep_their_split_and_give_each_frame_its_pose(tmp_path, cached):
    cache = cached(ctrlworld_folder(tmp_path / "d"))
    assert cache.held_out().tolist() == [False, True]
    assert cache.index["embodiment"] == ["0", "1"]
    assert cache.actions(1)[:, 0].tolist() == [[n] * 3 for n in range(6)]


def test_metadata_cannot_name_a_file_outside_the_dataset(tmp_path):
    write_video(tmp_path / "outside.mp4", [numbered(n) for n in range(6)])
    root = ctrlworld_folder(tmp_path / "d", videos=[{"video_path": "../outside.mp4"}])
    assert "../outside.mp4 is missing" in check(root)["skipped"][0]


def test_no_pt_file_runs_code(tmp_path):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "s/a").mkdir(parents=True)
    torch.save({"frames": Runs()}, file := tmp_path / "s/a/a_shard0000.pt")
    assert "never run code" in check(tmp_path / "s")["skipped"][0]
    for script, flag in (("tokenizer", "--init"), ("tokenizer", "--resume"), ("ctrlworld", "--vae")):
        run(f"train_{script}.py", flag, file, cwd=tmp_path, status=2).refused("never run code")
    assert not (tmp_path / "ran").exists()


def test_hdf5_offsets_are_checked_against_the_columns(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["pixels"] = np.zeros((30, 8, 8, 3), np.uint8)
        file["action"] = np.zeros((30, 2))
        file["ep_len"] = [10, 12, 15]
        file["ep_offset"] = [0, 10, 20]
    first, second = check(tmp_path / "a.h5")["skipped"]
    assert "run into the next episode" in first
    assert "ends at row 35, but pixels has 30" in second
    cut(tmp_path / "a.h5")
    run("data.py", "check", tmp_path / "a.h5", status=2).refused("cut short")


def test_past_a_limit_the_refusal_names_it(tmp_path):
    file = io.BytesIO()
    Image.new("L", (1, 1)).save(file, "png")
    header = b"IHDR" + struct.pack(">II", 9000, 9000) + file.getvalue()[24:29]
    (tmp_path / "big").mkdir()
    for name in ("1.png", "2.png"):
        (tmp_path / "big" / name).write_bytes(
            file.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + file.getvalue()[33:]
        )
    assert "limit of 8192 × 8192" in check(tmp_path / "big")["skipped"][0]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("pixels", (2, 50_000, 50_000, 3), np.uint8, chunks=(1, 64, 64, 3))
        file["ep_len"] = [2]
        file["ep_offset"] = [0]
    with pytest.raises(InputError, match="limit of 8192"):
        check(tmp_path / "a.h5")
    root = lerobot_v2(tmp_path / "d", 1)
    for text, limit in (('{"a":' * 100 + "1" + "}" * 100, "nested"), ("[" * 10**6, "nested"), (" " * 2**26, "32 MiB")):
        (root / "meta/info.json").write_text(text)
        with pytest.raises(InputError, match=limit):
            check(root)
