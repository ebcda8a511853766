"""Nothing that is held out is trained on: not under another name, and not against the dataset's or the user's word."""

import json
import shutil

import numpy as np
import pytest
from helpers import SHARED, check, lerobot_v2, numbered, real_data, summary, v2_files, write_hdf5, write_video
from test_arrays import write_store
from test_dataset_life import held_out_names

import data
from sources import splits
from support.errors import InputError

pytestmark = pytest.mark.quick


def episode(number):
    return {"camera": np.stack([numbered(4 * number + t) for t in range(4)]), "action": np.full((4, 1), number + 1.0)}


def held_out_numbers(cache):
    return sorted(int(cache.actions(e)[1, 0, 0]) - 1 for e in np.flatnonzero(cache.held_out()))


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("train/{}.npz", "eval/{}.npz"),
        ("lift/Training/{}.h5", "lift/Validation/{}.h5"),
        ("train_{}.npz", "test_{}.npz"),
        ("ep{}.npz", "val/ep{}.npz"),
        ("train/test_tube/{}.npz", "val/test_tube/{}.npz"),
    ],
)
def test_a_split_in_the_names_of_folders_or_files(tmp_path, cached, train, val):
    for number in range(7):
        write_store(tmp_path / "d" / (val if number in (1, 2) else train).format(number), episode(number))
    assert held_out_numbers(cached(tmp_path / "d")) == [1, 2]


def test_a_task_that_has_such_a_word_is_no_split():
    assert (
        splits.sides_in(["test_tube/1.mp4", "pour/1.mp4"]) == splits.sides_in(["test/1.mp4", "test/2.mp4"]) == ["", ""]
    )


@pytest.mark.parametrize("way", ["groups", "flat stores", "attributes", "val.txt", "splits.json"])
def test_a_split_in_stores_and_lists(tmp_path, cached, way):
    sides = {"train": [0, 3, 4, 5], "val": [1, 2]}
    root = tmp_path / "d"
    root.mkdir()
    if way == "groups":
        groups = {f"{side}/demo_{n}": episode(n) for side, numbers in sides.items() for n in numbers}
        write_store(
            root / "a.h5", {f"{group}/{key}": rows for group, own in groups.items() for key, rows in own.items()}
        )
    for side, numbers in sides.items():
        if way == "flat stores":
            pixels, actions = (np.concatenate([episode(n)[key] for n in numbers]) for key in ("camera", "action"))
            write_hdf5(root / f"arm_{side}.h5", pixels, actions, [4] * len(numbers))
        for number in numbers if way not in ("groups", "flat stores") else []:
            write_store(root / f"ep{number}.h5", episode(number), **{"split": side} if way == "attributes" else {})
    if way == "val.txt":
        (root / way).write_text("ep1.h5\r\nep2\r\n")
    if way == "splits.json":
        (root / way).write_text(json.dumps(sides))
    assert held_out_numbers(cached(root)) == [1, 2]


def test_lerobots_own_split_and_the_users_choice(tmp_path, cached):
    root = lerobot_v2(tmp_path / "d", 10, length=4)
    info = json.loads((root / "meta/info.json").read_text())
    (root / "meta/info.json").write_text(json.dumps(info | {"splits": {"train": "0:8", "test": "8:10"}}))
    for asked, numbers in (([], [8, 9]), (["0.3"], [1, 4, 8]), (["0", "episode_000007", "2:4"], [0, 2, 3, 7])):
        assert np.flatnonzero(cached(root, held_out=asked).held_out()).tolist() == numbers
    for asked, words in ((["17"], "no episode's name or number"), (["1.5"], "no share"), (["0:10"], "no episode of d")):
        with pytest.raises(InputError, match=words):
            cached(root, held_out=asked).held_out()


def test_identical_episodes_are_named_and_stay_on_one_side(tmp_path, cached):
    root = lerobot_v2(tmp_path / "d", 7, length=4)
    for original, copy in ((4, 11), (2, 14)):
        for old, new in zip(v2_files(root, original), v2_files(root, copy)):
            shutil.copy(old, new)
    assert held_out_names(cached(root)) == ["episode_000004", "episode_000011"]
    assert check(root)["duplicates"] == ["episode_000011 = episode_000004", "episode_000014 = episode_000002"]
    for number, name in enumerate(["train/a", "train/b", "val/c"]):
        write_video(tmp_path / f"v/{name}.mp4", [numbered(number % 2 + 1)] * 3)
    assert held_out_names(cached(tmp_path / "v")) == ["train/a.mp4", "val/c.mp4"]


def test_a_copy_in_another_dataset_is_not_trained_on(tmp_path, cached):
    for name, numbers in (("a", range(6)), ("b", [4, 7, 8])):
        for place, number in enumerate(numbers):
            write_store(tmp_path / f"{name}/{place}.npz", episode(number))
    train, _ = data.split([cached(tmp_path / "a"), cached(tmp_path / "b")], 2)
    assert train.of_dataset(1)[:, 1].tolist() == [1]


def test_two_datasets_can_be_the_sides_of_one_split(tmp_path, train):
    folders = [lerobot_v2(tmp_path / side, 5, length) for side, length in (("val", 18), ("train", 20))]
    text = train("ctrlworld", tmp_path / "w", "--data", *folders, "--max_steps=1").text
    assert (
        "val: 0 episodes to train on and 5 held out" in text and "train: 5 episodes to train on and 0 held out" in text
    )
    assert summary(tmp_path / "w")["eval"]["margin/psnr_copy/episodes"] > 1


@real_data
def test_the_bridge_samples_two_splits_are_the_same_episodes():
    found = check(SHARED / "rlds", cameras=["image_0"])
    assert (len(found["duplicates"]), len(found["held_out"])) == (25, 6)
    assert sum("-train." in name for name in found["held_out"]) == 3
