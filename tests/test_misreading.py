"""Data that can be misread without a word: their actions, splits, names, rewards, ends, frames and files of text."""

import json
from argparse import Namespace

import h5py
import numpy as np
import pytest
import torch
from helpers import ROOT, SHARED, check, real_data, run, v2_files, write_info, write_parquet, write_video

import data
from parts.robots.embodiments import find_embodiments, standardised
from parts.trials.starts import held_out_starts
from sources import ends, splits
from sources.order import order_like
from support import checkpoints
from support.errors import InputError
from train_jepa import JEPA


def picture(place, ground=(30, 60, 90)):
    """A white square in a room with a stripe, so that the empty room is not blank."""
    frame = np.full((48, 48, 3), ground, np.uint8)
    frame[:4] = 160
    column, row = np.int64(place)
    frame[max(row, 0) : max(row + 8, 0), max(column, 0) : max(column + 8, 0)] = 255
    return frame


def wander(seed, length=24):
    """An episode's columns. Row t's action moves the square from frame t to the next."""
    rng = np.random.default_rng(seed)
    places = [rng.uniform(8, 36, 2)]
    for _ in range(length):
        places.append(np.clip(places[-1] + rng.uniform(-4, 4, 2), 4, 40))
    places = np.float32(places)
    return {"image": np.stack(list(map(picture, places[:-1]))), "action": np.diff(places, axis=0), "state": places[:-1]}


def save_each(root, episodes):
    root.mkdir(parents=True)
    for number, columns in enumerate(episodes):
        np.savez(root / f"{number}.npz", **columns)
    return root


def joined(episodes):
    return {key: np.concatenate([own[key] for own in episodes]) for key in episodes[0]}


def save_flat(path, episodes):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(joined(episodes) | {"ep_len": [len(own["action"]) for own in episodes]})
    return path


def save_lerobot(root, episodes, names=None):
    """Columns of pictures become videos, in the order in which an episode has them."""
    cameras = [key for key, rows in episodes[0].items() if rows.ndim == 4]
    features = {key: {"dtype": "float32", "names": (names or {}).get(key)} for key in episodes[0] if key not in cameras}
    write_info(root, "v2.1", cameras, **features)
    info = json.loads((root / "meta/info.json").read_text())
    (root / "meta/info.json").write_text(json.dumps(info | {"robot_type": "arm", "fps": 5}))
    for number, columns in enumerate(episodes):
        write_parquet(v2_files(root, number)[0], **{key: columns[key].tolist() for key in features})
        for camera in cameras:
            write_video(v2_files(root, number, camera)[1], columns[camera], rate=5)
    return root


# ------------------------------------------------------------------------------- pictures that contradict the actions


@pytest.fixture
def late(tmp_path):
    """Its recorder appended each picture after the step."""
    episodes = [wander(seed) for seed in range(6)]
    return save_each(tmp_path / "late", [{"image": own["image"][1:], "action": own["action"][:-1]} for own in episodes])


def test_contradicting_pictures_are_refused_until_the_flag_settles_it(tmp_path, late, train):
    train("ctrlworld", tmp_path / "w", "--data", late, status=2).refused("contradict", "--actions_lead to")
    train("jepa", tmp_path / "j", "--data", late, status=2).refused("contradict", "--actions_lead from")
    assert not (tmp_path / "w").exists()
    for way in ("to", "from"):
        args = Namespace(cache=tmp_path / "cache", actions_lead=way)
        assert data.open_sources(args, [str(late)], ("video", "actions"))[0].actions_lead == way
    assert data.open_sources(Namespace(cache=tmp_path / "cache"), [str(late)], ("video",))


UNCHECKED = "from sources import findings; findings.require_agreement = lambda *words: None"


def test_the_launcher_refuses_them_before_its_tokenizer_and_a_stored_run_goes_on(tmp_path, late, train):
    words = [tmp_path, "ctrlworld", ROOT / "train_ctrlworld.py", "--data", late]
    run("tools/stages.py", *words, status=2).refused("--actions_lead to")
    train("jepa", tmp_path / "j", "--data", late, "--max_steps=1", prelude=UNCHECKED)
    assert "resuming" in train("jepa", tmp_path / "j", "--data", late, "--max_steps=2").text


def test_the_verdict_is_kept_until_the_files_change(tmp_path, late, monkeypatch):
    def open_late():
        return data.open_sources(Namespace(cache=tmp_path / "cache"), [str(late)], ("actions",))

    with pytest.raises(InputError, match="contradict"):
        open_late()
    with monkeypatch.context() as patch, pytest.raises(InputError, match="contradict"):
        patch.delattr("sources.findings.read_items")
        open_late()
    for number in range(6):
        np.savez(late / f"{number}.npz", **wander(number))
    assert open_late()


# ---------------------------------------------------------------------------------------------------- held-out names


@pytest.mark.parametrize("name", ["val.h5", "arm_valid.hdf5", "TEST.h5", "pick_test.h5", "val_arm_2.h5", "held-out.h5"])
@pytest.mark.parametrize("apart", [False, True], ids=["one folder", "two paths"])
def test_a_file_that_is_named_as_held_out_stays_so(tmp_path, cached, name, apart):
    held_out = save_flat(tmp_path / "d" / name, [wander(seed, 4) for seed in range(6)])
    other = save_flat(tmp_path / "d/demos.h5", [wander(seed, 5) for seed in range(6, 12)])
    caches = [cached(path) for path in ([held_out, other] if apart else [other.parent])]
    splits.find_sides([cache.source for cache in caches])
    train, val = data.split(caches, 2)
    assert (train.stretches[:, 3].tolist(), val.stretches[:, 3].tolist()) == ([5] * 6, [4] * 6)
    assert not apart or caches[0].source.same_robot_as == 1


@pytest.mark.parametrize("names", ["test_tube.h5 pour.h5", "drop_test.mp4 a.mp4", "so100_test b", "val.h5 test.h5"])
def test_a_task_is_not_held_out_and_nor_is_everything(names):
    assert not any(splits.named_held_out(names.split()))


# ----------------------------------------------------------------------------------------------- joints and cameras


def session(root, first_seed, joints=("pan", "lift"), cameras=("top", "wrist"), unit=1.0):
    """`lift` is always above 100 units and `pan` below, and only the wrist camera is red."""
    episodes = []
    for seed in range(first_seed, first_seed + 5):
        own = wander(seed, 21)
        by_name = {"pan": own["state"][:, 0], "lift": own["state"][:, 1] + 100}
        state = unit * np.stack([by_name[joint] for joint in joints], 1)
        views = {"top": own["image"], "wrist": np.stack([picture(place, (200, 0, 0)) for place in own["state"]])}
        columns = {camera: views[camera][:-1] for camera in cameras}
        episodes.append(columns | {"action": state[1:], "observation.state": state[:-1]})
    return save_lerobot(root, episodes, {"action": list(joints), "observation.state": list(joints)})


def assert_in_base_order(starts):
    assert starts
    for start in starts:
        top, wrist = start.frames(0)[:, 0].mean((1, 2))
        assert top < 100 < wrist and start.pose[0] < 100 < start.pose[1] and start.state[0] < 100 < start.state[1]


def test_joints_and_cameras_are_matched_by_name_in_a_mix_after_init_and_in_the_tools(tmp_path, train):
    base = session(tmp_path / "base", 0)
    other = session(tmp_path / "other", 5, ("lift", "pan"), ("wrist", "top"))
    train("ctrlworld", tmp_path / "mix", "--data", base, other, "--max_steps=1")
    [robot] = checkpoints.load(tmp_path / "mix/best.pt").extra["embodiments"].values()
    assert robot["high"][0] < 100 < robot["low"][1] and robot["state"][0][0] < 50
    text = train("ctrlworld", tmp_path / "tuned", "--data", other, "--init", tmp_path / "mix", "--max_steps=1").text
    assert "matched by name: pan, lift" in text and "outside the range" not in text
    train("ctrlworld", tmp_path / "tuned", "--data", other, "--max_steps=2")
    for name in ("mix", "tuned"):
        assert_in_base_order(held_out_starts(tmp_path / name / "latest.pt", (32, 32)))

    saved = torch.load(tmp_path / "mix/best.pt")
    del saved["identity"]["names"], saved["args"]["legacy"]  # as earlier versions stored it
    torch.save(saved, tmp_path / "old.pt")
    train("ctrlworld", tmp_path / "from_old", "--data", other, "--init", tmp_path / "old.pt", "--max_steps=1")
    assert_in_base_order(held_out_starts(tmp_path / "from_old/best.pt", (32, 32)))


def test_the_jepa_matches_them_too_and_other_units_are_reported(tmp_path, train):
    base = session(tmp_path / "base", 0)
    other = session(tmp_path / "other", 5, ("lift", "pan"), ("wrist", "top"))
    text = train("jepa", tmp_path / "j", "--data", base, other, "--max_steps=1", "--frame_stride=1").text
    _, _, least, greatest = JEPA.load(tmp_path / "j/best.pt").action_stats
    assert greatest[0] < 100 < least[1] and text.count("one camera, top") == 2 and "times as" not in text
    radians = session(tmp_path / "radians", 0, unit=1 / 57)
    text = train(
        "jepa", tmp_path / "k", "--data", radians, "--init", tmp_path / "j", "--max_steps=1", "--frame_stride=1"
    ).text
    assert "times as narrow as in --init" in text


def test_a_mix_reports_other_units_and_refuses_a_camera_that_would_be_two_views(tmp_path, cached, capsys):
    base = cached(session(tmp_path / "base", 0))
    find_embodiments(data.split([base, cached(session(tmp_path / "degrees", 0, unit=57))], 2)[0], None)
    assert "the actions of degrees is 57 times as wide as in base" in capsys.readouterr().out
    with pytest.raises(InputError, match="wrist would be two views"):
        find_embodiments(data.split([base, cached(session(tmp_path / "one", 5, cameras=["wrist"]))], 2)[0], None)


@pytest.mark.parametrize(
    "names, known, order",
    [
        ("c a b", "a b c", [1, 2, 0]),
        ("wrist.pos elbow.pos", "main_elbow main_wrist", [1, 0]),
        ("top side wrist", "wrist", [2, 0, 1]),
        ("grip x y", "a b grip", [1, 2, 0]),
        ("joint_1 joint_0", "action[0] action[1]", [0, 1]),
        ("x x y", "y x x", [2, 0, 1]),
    ],
)
def test_names_that_are_known_take_their_known_places(names, known, order):
    assert order_like(names.split(), known.split()) == order


# ---------------------------------------------------------------------------------------------------- rewards and ends


@pytest.mark.parametrize("prize", [100, -100, 1e6])
def test_a_rare_large_reward_is_a_target_and_an_error_code_is_not(tmp_path, cached, prize):
    episodes = [wander(seed) for seed in range(6)]
    for own in episodes:
        own["reward"] = -1e-5 * np.square(own["action"]).sum(1)
    episodes[0]["reward"][5] = prize
    episodes[1]["reward"][5] = -3e38
    cache = cached(save_each(tmp_path / "d", episodes))
    [robot] = find_embodiments(data.split([cache], 2)[0], None).values()
    targets = [standardised(cache.reward(episode), *robot["reward"])[6] for episode in (0, 1)]
    assert 5 < abs(targets[0]) < 20 and np.isnan(targets[1])


LENGTHS = [5, 9, 7, 9, 9]  # the time limit is 9
WRITERS = {
    "D4RL": lambda end, limit: {"terminals": end, "timeouts": limit},
    "Minari": lambda end, limit: {"terminations": end, "truncations": limit},
    "Dreamer": lambda end, limit: {"is_terminal": end, "is_last": end | limit},
    "dm_env": lambda end, limit: {"discount": 1.0 - end},
    "Stable-Baselines3": lambda end, limit: {"dones": end | limit, "timeouts": limit},
    "old Gym": lambda end, limit: {"done": end | limit},
    "limit as terminated": lambda end, limit: {"terminated": end | limit},
    "LeRobot": lambda end, limit: {"next.done": end | limit, "next.truncated": limit},
}


def with_flags(writer, lengths=LENGTHS):
    episodes = []
    for seed, length in enumerate(lengths):
        is_last = np.arange(length) == length - 1
        episodes.append(wander(seed, length) | writer(is_last & (length < 9), is_last & (length == 9)))
    return episodes


def end_labels(cache):
    return [cache.end(episode).sum() for episode in range(len(cache.lengths))]


@pytest.mark.parametrize("writer", WRITERS)
def test_a_true_end_is_told_from_a_time_limit(tmp_path, cached, writer):
    episodes = with_flags(WRITERS[writer])
    save = save_lerobot if writer == "LeRobot" else save_each
    assert end_labels(cached(save(tmp_path / "d", episodes))) == [1, 0, 1, 0, 0]
    if writer not in ("LeRobot", "dm_env"):
        np.savez(tmp_path / "flat.npz", **joined(episodes))
        assert end_labels(cached(tmp_path / "flat.npz", frame_stride=2)) == [1, 0, 1, 0, 0]


def test_flags_that_only_mark_where_a_recording_stops_teach_no_end(tmp_path, cached):
    demos = with_flags(WRITERS["old Gym"], [5, 6, 7, 8])
    assert np.isnan(end_labels(cached(save_each(tmp_path / "demos", demos)))).all()
    demos[0]["done"][2:] = True  # robomimic's, from a success on
    demos[1]["done"][:] = False
    assert np.isnan(end_labels(cached(save_each(tmp_path / "mixed", demos)))).all()


@pytest.mark.parametrize(
    "flags, steps, expected",
    [
        ([1, 1, 1], [40, 40, 40], [0, 0, 0]),
        ([1, 1, 0], [40, 40, 12], [0, 0, 0]),
        ([1, 1, 1, 0], [40, 40, 40, 40], [1, 1, 1, 0]),
        ([1, 1, 1, 0], [12, 12, 12, 40], [1, 1, 1, 0]),
        ([1, 1, 1, 1], [12, 20, 31, 31], [1, 1, 1, 1]),
    ],
)
def test_only_a_step_that_ends_every_episode_is_a_time_limit(flags, steps, expected):
    assert ends.true_ends(list(map(bool, flags)), steps, may_be_stops=False)[0] == expected


@pytest.mark.parametrize("envs", [1, 3])
def test_a_vector_environments_buffer_holds_each_ones_episodes(tmp_path, cached, envs):
    lengths = [np.roll(LENGTHS, env) for env in range(envs)]
    runs = [joined(with_flags(WRITERS["Stable-Baselines3"], own)) for own in lengths]
    np.savez(tmp_path / "buffer.npz", **{key: np.stack([own[key] for own in runs], 1) for key in runs[0]})
    cache = cached(tmp_path / "buffer.npz", size=(48, 48))
    assert cache.lengths.tolist() == np.concatenate(lengths).tolist()
    assert end_labels(cache) == (cache.lengths < 9).tolist()
    for episode in range(len(cache.lengths)):
        assert np.allclose(np.diff(cache.state(episode), axis=0), cache.actions(episode)[1:, 0])
        assert (cache.frames(episode)[-1, 0].transpose(1, 2, 0) == picture(cache.state(episode)[-1])).all()
    if envs > 1:
        np.savez(tmp_path / "turned.npz", **{key: np.stack([own[key] for own in runs]) for key in runs[0]})
        with pytest.raises(InputError, match="axis of environments"):
            cached(tmp_path / "turned.npz")


# ------------------------------------------------------------------------------------------------------ stale frames


@pytest.mark.parametrize("count, streams", [(1, False), (2, True)])
def test_frames_left_over_from_the_episode_before_are_cut_off(tmp_path, cached, count, streams):
    episodes = [wander(seed) for seed in range(4)]
    for before, own in zip(episodes, episodes[1:]):
        own["image"][:count] = before["image"][-1]
    root = save_lerobot(tmp_path / "d", episodes)
    assert f"frame {count}: episode_000001, episode_000002, episode_000003" in check(root)["notes"][0]
    cache = cached(root, (48, 48), stream_frames=streams)
    assert cache.lengths.tolist() == [24, *[24 - count] * 3]
    assert np.abs(cache.frames(1)[0, 0].transpose(1, 2, 0) - episodes[1]["image"][count].astype(int)).mean() < 3
    assert np.array_equal(cache.actions(1)[1:, 0], episodes[1]["action"][count:-1])
    assert np.array_equal(cache.state(1), episodes[1]["state"][count:])


@pytest.mark.parametrize("frozen", [slice(6, None), slice(0, None), slice(10, 25)])
@pytest.mark.parametrize("columns", [("image", "action", "state"), ("image", "action")], ids=["state", "actions"])
def test_an_episode_whose_camera_froze_is_left_out(tmp_path, cached, frozen, columns):
    episodes = [{key: wander(seed, 36)[key] for key in columns} for seed in range(4)]
    episodes[2]["image"][frozen] = episodes[2]["image"][frozen.start]
    root = save_lerobot(tmp_path / "d", episodes)
    [reason] = check(root)["skipped"]
    assert reason.startswith(f"episode_000002: image is frozen from frame {frozen.start} ")
    assert cached(root, frame_stride=3).index["item"] == [0, 1, 3]


def test_a_robot_at_rest_or_out_of_view_a_blank_camera_and_a_cut_recording_raise_no_alarm(tmp_path):
    whole = wander(0, 8 * 30)
    episodes = [{key: rows[start : start + 30].copy() for key, rows in whole.items()} for start in range(0, 240, 30)]
    episodes[1]["image"][5:] = episodes[1]["image"][5]
    episodes[1]["state"][5:] = episodes[1]["state"][5] + np.random.default_rng(0).normal(0, 0.01, (25, 2))
    episodes[3]["image"][5:] = picture((-20, -20))
    episodes[5]["image"][:] = 0
    found = check(save_each(tmp_path / "d", episodes))
    assert (found["lengths"], found["notes"]) == ([30] * 8, ["image is blank throughout: 5.npz"])


@real_data
@pytest.mark.parametrize("name", ["hdf5/tworoom_v005.h5", "hdf5/pusht_v005.h5"])
def test_real_frames_are_not_stale(name):
    found = check(SHARED / name)
    assert not found["skipped"] and not any("left over" in note for note in found["notes"])


# ------------------------------------------------------------------------------------------------ files beside videos


def takes(root, suffix="", text=lambda rows: ""):
    for number in (6, 7, 8):
        own = wander(number, 10)
        write_video(root / f"take{number}.mp4", own["image"])
        if suffix:
            (root / f"take{number}{suffix}").write_text(text([f"{x:.2f},{y:.2f}" for x, y in own["action"]]))
    return root


@pytest.mark.parametrize("bad", ["#N/A,1.5", "#DIV/0!,#DIV/0!", "#WERT!,1.5", "NA,NA", ",", "oops,1.5"])
@pytest.mark.parametrize("header", ["dx,dy\n", ""])
def test_a_row_with_a_spreadsheets_error_is_never_dropped(tmp_path, bad, header):
    root = takes(tmp_path / "d", ".csv", lambda rows: header + "\n".join([*rows[:3], "# a pause", *rows[3:]]))
    lines = (root / "take6.csv").read_text().splitlines()
    for line in (bool(header), len(lines) // 2, len(lines) - 2):
        (root / "take6.csv").write_text("\n".join([*lines[:line], bad, *lines[line + 1 :]]))
        found = check(root)
        assert (found["lengths"], found["action_dim"]) == ([10, 10], 2)
        assert f"take6.csv line {line + 1} " in found["skipped"][0]


@pytest.mark.parametrize("actions", ["", ".csv", "_actions.txt"])
def test_a_text_that_is_named_after_a_video_is_its_instruction(tmp_path, cached, actions):
    root = takes(tmp_path / "d", actions, "\n".join)
    (root / "take6.txt").write_text("dx dy\n1 2\n3 4\n")
    (root / "take8.TXT").write_bytes("\r\nöffne die Tür\r\n".encode("utf-16"))
    for text in ("move 2 cups", "", "wave"):
        (root / "take7.txt").write_text(text)
        cache = cached(root)
        assert cache.index["instruction"] == ["", text, "öffne die Tür"]
        assert cached(root / "take7.mp4").index["instruction"] == [text]
    assert cache.index["action_dim"] == [2 if actions else 0] * 3


def test_a_run_reads_its_data_as_it_began_to_though_detection_would_now_differ(tmp_path, train):
    root = save_each(tmp_path / "d", [wander(seed) for seed in range(5)])
    train("jepa", tmp_path / "j", "--data", root, "--max_steps=1")
    [reading] = checkpoints.load(tmp_path / "j/latest.pt").args["readings"]
    assert (reading["action_keys"], reading["actions_lead"]) == (["action"], "from")
    other_rule = (
        "from sources.formats.tables import Tables as T; T.lead_by_first_rows = lambda s, t: s.choose_lead('to', '')"
    )
    assert (
        "changed: the dataset"
        not in train("jepa", tmp_path / "j", "--data", root, "--max_steps=2", prelude=other_rule).text
    )


def test_reader_3_takes_only_the_columns_that_begin_with_action(tmp_path, cached):
    episodes = [wander(seed) | {"base_action": np.random.default_rng(seed).random((24, 1))} for seed in range(3)]
    root = save_each(tmp_path / "d", episodes)
    assert [cached(root, reader=reader).index["action_dim"][0] for reader in (3, 4)] == [2, 3]
