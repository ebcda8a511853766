"""Datasets are read as their writers meant them: in step, with nothing dropped, and with the colours that were seen."""

import io
import json

import h5py
import numpy as np
import pytest
import torch
from helpers import (
    SHARED,
    assert_aligned,
    check,
    lerobot_v2,
    numbered,
    real_data,
    run,
    v2_files,
    write_info,
    write_parquet,
    write_video,
)
from PIL import Image
from test_alignment import v3
from test_arrays import BOUNDS, COLUMNS, ENDS, EPISODES, LENGTHS, write_store

import data
from sources import open_source
from sources.formats import roles
from support.errors import InputError


def one_each(root, change, name="episode_{}.npz"):
    """A store for each of the three episodes, with the columns that `change` makes of the usual ones."""
    for number, episode in enumerate(EPISODES):
        write_store(root / name.format(number), change(episode))
    return root


def arriving(episode, first):
    """As dm_env has it: a row holds the action and the reward that led to it."""
    return episode | {name: np.concatenate([episode[name][:1] * 0 + first, episode[name][:-1]]) for name in MOVED}


MOVED = ("action", "reward")

# ---------------------------------------------------------------------------------------------------- frames and rows


@pytest.mark.parametrize("first", [0, np.nan])
@pytest.mark.parametrize("name", ["episode_{}.npz", "episode_{}.h5"])
def test_a_first_action_that_is_always_blank_leads_to_its_row(tmp_path, cached, first, name):
    def change(episode):
        return arriving(episode | {"action": episode["action"] + 100}, first)

    cache = cached(one_each(tmp_path / "d", change, name))
    assert cache.actions(1)[1:4].ravel().tolist() == [107, 108, 109]
    assert cache.reward(1)[:4].tolist() == [0, 7, 8, 9]


def test_a_robot_that_starts_at_rest_is_not_taken_for_dm_env(tmp_path):
    def change(episode):
        return episode | {"action": episode["action"] * (np.arange(len(episode["action"])) > 1)[:, None]}

    assert open_source(str(one_each(tmp_path / "d", change))).actions_lead == "from"


def test_step_type_gives_the_bounds(tmp_path, cached):
    columns = {key: np.concatenate([arriving(episode, 0)[key] for episode in EPISODES]) for key in COLUMNS}
    step_type = np.concatenate([[0, *[1] * (length - 2), 2] for length in LENGTHS])
    write_store(tmp_path / "a.h5", columns | {"step_type": step_type})
    assert_aligned(cached(tmp_path / "a.h5"), LENGTHS)


def test_a_flag_says_what_the_file_cannot_and_keys_the_cache(tmp_path, cached):
    root = one_each(tmp_path / "d", lambda episode: arriving(episode, 99))
    assert cached(root).actions(1)[1].item() == 99
    cache = cached(root, actions_lead="to")
    assert_aligned(cache, LENGTHS)
    assert cache.reward(1).sum() == 99 + sum(range(7, 18))
    lerobot = cached(lerobot_v2(tmp_path / "arm", 1), actions_lead="to")
    assert lerobot.actions(0)[1:4, 0, 0].tolist() == [1, 2, 3]


def dots(root, rows_later, as_places):
    """A square that each action moves, or is sent to. Each action is stored so many rows later than its frame."""
    rng = np.random.default_rng(0)
    for number in range(4):
        places = np.clip(16 + rng.integers(-2, 3, (41, 2)).cumsum(0), 0, 26)
        frames = np.zeros((41, 32, 32, 3), np.uint8)
        for frame, (x, y) in zip(frames, places):
            frame[y : y + 6, x : x + 6] = 255
        actions = places[1:] if as_places else np.diff(places, axis=0)
        write_store(root / f"{number}.npz", {"image": frames[rows_later:][:40], "action": actions + 0.5})
    return root


@pytest.mark.parametrize("as_places", [False, True])
def test_check_says_whether_the_pictures_agree(tmp_path, as_places):
    before, after = dots(tmp_path / "a", 0, as_places), dots(tmp_path / "b", 1, as_places)
    assert check(before)["pictures"].startswith("agree")
    assert check(after)["pictures"].endswith("--actions_lead to")
    assert check(after, actions_lead="to")["pictures"].startswith("agree")
    assert check(before, actions_lead="to")["pictures"].endswith("--actions_lead from")


@real_data
@pytest.mark.parametrize("name", ["lerobot/g1_can_v21", "lerobot/cr5_wrist_v21", "hdf5/pusht_v005.h5", "rlds"])
def test_real_data_raise_no_alarm(name):
    found = data.check(open_source(str(SHARED / name)), limit=8)
    assert found["actions_lead"].startswith("from") and "DISAGREE" not in found["pictures"]


@pytest.mark.parametrize("stride", [1, 2, 5])
def test_an_episodes_rewards_sum_to_what_was_recorded(tmp_path, cached, stride):
    cache = cached(one_each(tmp_path / "d", dict), frame_stride=stride)
    assert [cache.reward(e).sum() for e in range(3)] == [episode["reward"].sum() for episode in EPISODES]
    gym = cached("gym:CartPole-v1:3", frame_stride=stride)
    assert [gym.reward(e).sum() for e in range(3)] == [gym.source.episode(e).length - 1 for e in range(3)]


@pytest.mark.parametrize("count", [1, 3])
def test_a_to_timestamp_may_be_the_last_frames_own_time(tmp_path, cached, count):
    ranges = [(2 * episode, 2 * episode + 1.9) for episode in range(count)]
    assert_aligned(cached(v3(tmp_path / "d", [20] * count, ranges, range(20 * count))), [20] * count)


# ------------------------------------------------------------------------------------------------ nothing is dropped


@pytest.mark.parametrize(
    ("keys", "taken"),
    [
        ("action base_action", "action base_action"),
        ("actions actions_abs action_dict/rel_pos rel_actions", "actions"),
        ("action action_is_pad prev_action annotation.human.action.task obs/action", "action"),
        ("action.pose action.buttonInputs", "action.pose action.buttonInputs"),
        ("action.position action.rotation action.gripper", "action.position action.rotation action.gripper"),
        ("action.left_arm action.right_arm action.head", "action.left_arm action.right_arm action.head"),
        ("action action.gripper_position action.gripper_velocity", "action action.gripper_position"),
        ("action.joints action.pose", ""),
    ],
)
def test_every_action_column_is_taken_that_says_something_new(keys, taken):
    rng = np.random.default_rng(0)
    found = roles.distinct_actions(roles.action_columns(keys.split()), [], lambda key: rng.random((9, 2)))
    assert found == taken.split()


def test_parts_are_not_taken_beside_their_whole(tmp_path):
    def change(episode):
        vector = episode["action"] * [1, 0, 2]
        parts = {"left_arm": vector[:, :1], "left_gripper": vector[:, 1], "right_arm": vector[:, 2:], "vector": vector}
        return {"camera": episode["camera"]} | {f"joint_action/{key}": rows for key, rows in parts.items()}

    found = check(one_each(tmp_path / "d", change, "data/episode{}.h5"))
    assert (found["action_keys"], len(found["unused_columns"])) == (["joint_action/vector"], 3)


CODES = np.pad([ord(letter) for letter in "lift it"], (0, 9))
WORDS = {
    "code points": lambda e: {"instruction": np.tile(CODES, (len(e["action"]), 1)).astype(np.int32)},
    "one row of bytes": lambda e: {"language_instruction": CODES.astype(np.uint8)},
    "a string": lambda e: {"lang": np.array("lift it")},
}


@pytest.mark.parametrize("way", WORDS)
def test_instructions_in_columns(tmp_path, way):
    assert check(one_each(tmp_path / "d", lambda e: e | WORDS[way](e)))["instructions"] == ["lift it"]


@pytest.mark.parametrize(
    ("store", "note", "text"),
    [
        ("ep{}/rows.npz", "ep{}/meta.json", '{"info": {"task": "lift NUMBER"}}'),
        ("data/episode{}.h5", "instructions/episode{}.json", '{"seen": ["lift NUMBER"], "unseen": []}'),
        ("take_{}.npz", "take_{}_instruction.txt", "lift NUMBER\r\n"),
    ],
)
def test_instructions_in_files_beside_and_the_other_files_are_named(tmp_path, cached, store, note, text):
    root = one_each(tmp_path / "d", dict, store)
    for number in range(3):
        (root / note.format(number)).parent.mkdir(exist_ok=True)
        (root / note.format(number)).write_text(text.replace("NUMBER", str(number)))
    (root / "calibration.json").write_text("{}")
    assert cached(root).index["instruction"] == ["lift 0", "lift 1", "lift 2"]
    assert [name.lstrip("./") for name in check(root)["unused_files"]] == ["calibration.json"]
    (root / note.format(1)).write_text(text.replace("lift", "drop").replace("NUMBER", "it"))
    assert cached(root).index["instruction"][1] == "drop it"


def test_nested_words_a_state_that_all_share_and_a_blank_episode(tmp_path, cached, capsys):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        for number in range(6):
            demo = file.create_group(f"data/demo_{number}")
            demo.attrs["ep_meta"] = json.dumps({"lang": f"pick {number}"})
            demo["obs/image"] = EPISODES[1]["camera"] * np.uint8(number != 3)
            demo["obs/eef_pos"] = np.ones((12, 3))
            demo["states"] = np.ones((12, 100 + number))
            demo["actions"] = np.full((12, 2), number + 1.5)
            demo["actions"].attrs["names"] = ["x", "y"]
    found = check(tmp_path / "a.hdf5")
    assert (len(found["instructions"]), len(found["state_names"]), found["action_names"]) == (6, 3, ["x", "y"])
    assert (found["unused_columns"], found["notes"]) == (["states"], ["obs/image is blank throughout: demo_3"])
    train, _ = data.split([cached(tmp_path / "a.hdf5")], 2)
    assert train.stretches[:, 1].tolist() == [0, 1, 2, 5]
    assert "columns that are not used: states" in capsys.readouterr().out


def test_lerobots_nested_names_and_a_state_in_parts(tmp_path):
    root = lerobot_v2(tmp_path / "d", 1)
    numbers = {"dtype": "float32", "shape": [2]}
    parts = {f"observation.state.{part}": numbers for part in ("arm", "hand")}
    write_info(root, "v2.1", action=numbers | {"names": [["pan", "lift"]]}, effort=numbers, **parts)
    write_parquet(v2_files(root, 0)[0], **dict.fromkeys(["action", "effort", *parts], [[1.0, 2]] * 20))
    found = check(root)
    assert (found["action_names"], len(found["state_names"]), found["unused_columns"]) == (
        ["pan", "lift"],
        4,
        ["effort"],
    )


# -------------------------------------------------------------------------------------------- actions beside a video


def lines(rows, separator=",", end="\n", header="dx,dy", row="{n}.0,0.5"):
    return end.join([*header.splitlines(), *(row.format(n=int(n), t=t) for t, n in enumerate(rows))]).replace(
        ",", separator
    )


TEXTS = {
    "plain": lines,
    "no header": lambda rows: lines(rows, header=""),
    "tabs and CRLF": lambda rows: lines(rows, "\t", "\r\n"),
    "spaces, CR and numpy's header": lambda rows: lines(rows, " ", "\r", "# dx,dy"),
    "semicolons and decimal commas": lambda rows: lines(rows, ";").replace(".", ","),
    "a title and blank lines": lambda rows: lines(rows, end="\n\n", header="Take 3,\ndx,dy"),
    "a separator at each end of line": lambda rows: lines(rows, header="dx,dy,", row="{n}.0,0.5,"),
    "pandas' defaults": lambda rows: lines(rows, header=",0,1", row="{t},{n}.0,0.5"),
    "times, counters and words": lambda rows: lines(rows, header="time,frame,dx,dy,note", row="{t}e-1,{t},{n},0.5,ok"),
    "a list in each cell": lambda rows: lines(rows, header="action", row='"[{n}.0, 0.5]"'),
}


def recordings(root, save, side="{:04d}_actions.csv", video="{:04d}_rgb.mp4"):
    for number, episode in enumerate(EPISODES):
        write_video(root / video.format(number), list(episode["camera"]))
        (root / side.format(number)).parent.mkdir(parents=True, exist_ok=True)
        save(root / side.format(number), np.column_stack([episode["action"], 0 * episode["action"] + 0.5]))
    return root


@pytest.mark.parametrize("way", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_csv_however_it_was_saved(tmp_path, cached, way, encoding):
    root = recordings(tmp_path / "d", lambda path, rows: path.write_bytes(TEXTS[way](rows[:, 0]).encode(encoding)))
    cache = cached(root)
    assert_aligned(cache, LENGTHS)
    assert cache.actions(1)[1, 0].tolist() == [7, 0.5]


SAVERS = {
    "csv": lambda path, rows: np.savetxt(path, rows, delimiter=","),
    "npy": np.save,
    "npz": lambda path, rows: np.savez(path, actions=rows),
    "pt": lambda path, rows: torch.save(torch.from_numpy(rows), path),
}


@pytest.mark.parametrize("kind", SAVERS)
@pytest.mark.parametrize(
    ("side", "video"),
    [
        ("{:04d}_actions", "{:04d}_rgb.mp4"),
        ("take{}", "take{}.mp4"),
        ("actions/{}", "videos/cam1/{:03d}.mp4"),
        ("ep_{}/actions", "ep_{}/top.mp4"),
    ],
)
def test_files_of_actions_find_their_videos(tmp_path, cached, kind, side, video):
    assert_aligned(cached(recordings(tmp_path / "d", SAVERS[kind], f"{side}.{kind}", video)), LENGTHS)


def test_states_rewards_words_and_a_second_camera_beside_them_and_a_lone_video(tmp_path, cached):
    root = recordings(tmp_path / "d", np.save, "{:04d}_actions.npy")
    recordings(root, np.save, "{:04d}_states.npy", "{:04d}_wrist.mp4")
    recordings(root, lambda path, rows: np.savetxt(path, rows[:, 0]), "{:04d}_rewards.txt")
    recordings(root, lambda path, rows: path.write_text("wave"), "{:04d}.txt")
    cache = cached(root)
    assert (cache.source.cameras, cache.index["instruction"][0]) == (["rgb", "wrist"], "wave")
    assert (cache.state(1)[0].tolist(), cache.reward(1)[1]) == ([7, 0.5], 7)
    assert cached(root / "0001_rgb.mp4").actions(0)[1, 0].tolist() == [7, 0.5]


def test_a_bad_file_of_actions_is_named_and_files_about_something_else_hide_no_video(tmp_path):
    root = recordings(tmp_path / "d", SAVERS["csv"])
    (root / "0001_actions.csv").write_text(lines(range(12)).replace("3.0", "oops"))
    write_video(root / "0007_rgb.mp4", [numbered(1)] * 5)
    found = check(root)
    assert "line 5" in found["skipped"][0] and found["unused_files"] == ["0007_rgb.mp4"]
    (root / "0001_actions.csv").write_text(lines(range(12)).replace("\n0.0", "\nn/a"))
    assert "line 2" in check(root)["skipped"][0]
    recordings(root, lambda path, rows: np.savetxt(path, rows[:2]))
    found = check(root)
    assert (found["format"], found["episodes"]) == ("videos", 4)
    assert "has 7 frames, not 2" in found["notes"][-1]


@pytest.mark.parametrize("frames_a_row", [1, 3])
def test_diffusion_policys_real_robot_layout(tmp_path, cached, frames_a_row):
    columns = {
        "data/action": COLUMNS["action"],
        "data/timestamp": 1.7e9 + np.arange(24) / 10,
        "meta/episode_ends": ENDS,
    }
    write_store(tmp_path / "d/replay_buffer.zarr", columns)
    for number, episode in enumerate(EPISODES):
        for camera in range(2):
            frames = list(episode["camera"].repeat(frames_a_row, 0))
            write_video(tmp_path / f"d/videos/{number}/{camera}.mp4", frames, rate=10 * frames_a_row)
    cache = cached(tmp_path / "d")
    assert_aligned(cache, LENGTHS)
    assert (cache.source.cameras, cache.source.fps) == (["0", "1"], 10)


def test_a_refusal_says_what_is_wrong_with_the_pictures(tmp_path):
    for step in range(3):
        write_store(tmp_path / f"d/episode_{step}.npz", {"rgb": numbered(step), "actions": np.ones(7)})
    with pytest.raises(InputError, match=r"holds a single frame, rgb \(32, 32, 3\)"):
        check(tmp_path / "d")


# ------------------------------------------------------------------------------------------------------------ pixels


def png(pixels):
    import av

    if pixels.ndim == 2:
        Image.fromarray(pixels).save(file := io.BytesIO(), "png")
        return file.getvalue()
    codec = av.CodecContext.create("png", "w")
    codec.height, codec.width, codec.pix_fmt = *pixels.shape[:2], "rgb48be"
    return bytes(codec.encode(av.VideoFrame.from_ndarray(pixels, "rgb48le"))[0])


@pytest.mark.parametrize("bits", [10, 12, 16])
@pytest.mark.parametrize("kind", ["grey", "colour", "raw"])
def test_sixteen_bits_keep_their_contrast_and_dark_frames_stay_dark(tmp_path, cached, bits, kind):
    frames = COLUMNS["camera"].astype(np.uint16) << (bits - 8)
    if kind != "raw":
        files = [np.frombuffer(png(frame[..., 0] if kind == "grey" else frame), np.uint8) for frame in frames]
        frames = np.array(files, h5py.vlen_dtype(np.uint8))
    write_store(tmp_path / "a.h5", COLUMNS | BOUNDS["offsets"] | {"camera": frames})
    cache = cached(tmp_path / "a.h5")
    ours = np.concatenate([cache.frames(episode)[:, 0] for episode in range(3)])
    assert np.abs(ours.astype(int) - COLUMNS["camera"].transpose(0, 3, 1, 2)).max() <= 1


@pytest.mark.parametrize("streams", [False, True])
def test_a_flag_swaps_red_and_blue(tmp_path, cached, streams):
    write_video(tmp_path / "a.mp4", [np.full((32, 32, 3), (40, 110, 200), np.uint8)] * 3)
    for bgr, colour in ((False, [40, 110, 200]), (True, [200, 110, 40])):
        cache = cached(tmp_path / "a.mp4", bgr=bgr, stream_frames=streams)
        assert cache.frames(0)[1, 0][:, 9, 9] == pytest.approx(colour, abs=4)


def test_the_preview_and_the_model_get_the_edges_of_a_wide_frame(tmp_path, train):
    frame = np.zeros((36, 64, 3), np.uint8)
    frame[:, -6:] = (255, 0, 0)
    root = lerobot_v2(tmp_path / "d")
    for episode in range(5):
        write_video(v2_files(root, episode)[1], [frame] * 20)

    def red_pixels(*words):
        run("data.py", "check", root, "--preview", tmp_path / "p.png", *words)
        return (np.abs(np.asarray(Image.open(tmp_path / "p.png")) - np.array([255, 0, 0])).max(2) < 30).sum()

    assert red_pixels() > 10_000 and red_pixels("--fit=crop") == 0
    run("data.py", "check", root, "--preview", root / "p.png", status=2).refused("never written to")

    train("tokenizer", tmp_path / "t", "--data", root, "--fit=pad", "--held_out=1", "--max_steps=1")
    train("ctrlworld", tmp_path / "w", "--data", root, "--vae", tmp_path / "t/best.pt", "--max_steps=1")
    config = json.loads((tmp_path / "w/config.json").read_text())
    assert (config["fit"], config["held_out"]) == ("pad", ["1"])
