"""Starting from a trained model keeps what it knows, and datasets in a mix can be weighted."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import lerobot_v2, run, run_sh, write_hdf5

import data
from support.checkpoints import DEMO
from train_ctrlworld import WorldModel


def dataset(path, actions):
    count = len(actions)
    write_hdf5(path, np.random.default_rng(0).integers(255, size=(count, 32, 32, 3)), actions, [count // 5] * 5)
    return path


def gentle(path, width=2, scale=0.3):
    return dataset(path, np.random.default_rng(0).uniform(-scale, scale, (100, width)))


def predictions(file, embodiment=None):
    world = WorldModel.load(file)
    frames = torch.randint(255, (1, 2, 3, 32, 32), generator=torch.Generator().manual_seed(0)).byte()
    world.reset(frames, "push the block to the left", embodiment)
    return world.step(torch.full((1, 4, 2), 0.25)).int(), world.state


def test_init_alone_brings_the_codec_the_network_and_the_statistics(tmp_path, cache_dir):
    words = ["--init", DEMO, "--data=world:push:6", "--max_steps=0", "--eval_batches=1", "--batch_size=2"]
    words += ["--kept_frames=0", "--dino=none"]  # as the demo has none
    done = run_sh("ctrlworld", *words, cwd=tmp_path, OUTPUT_DIR="out", CACHE_DIR=cache_dir)
    assert "keeps the statistics" in done.text and not (tmp_path / "out/tokenizer").exists()
    torch.testing.assert_close(predictions(tmp_path / "out/ctrlworld/best.pt"), predictions(DEMO))


@pytest.mark.parametrize(
    ("scale", "words", "is_kept"), [(0.3, [], True), (0.3, ["--new_embodiment"], False), (500, [], False)]
)
def test_a_robot_with_no_name_is_known_unless_its_actions_or_the_user_say_no(
    scale, words, is_kept, train, world_model, tmp_path
):
    path = gentle(tmp_path / "d.h5", scale=scale)
    done = train("ctrlworld", tmp_path / "w", "--init", world_model / "best.pt", "--data", path, *words)
    (before,) = WorldModel.load(world_model / "best.pt").trained.embodiments.values()
    (after,) = WorldModel.load(tmp_path / "w/best.pt").trained.embodiments.values()
    assert (after["high"] == before["high"]) == (after["id"] == before["id"]) == is_kept
    assert ("keeps the statistics" if is_kept else "is new to --init") in done.text


@pytest.mark.parametrize("backbone", ["dit", "mlp"])
def test_a_wider_robot_joins_without_changing_the_known_one(backbone, train, tmp_path):
    words = ["--backbone", backbone, "--state_cond=false", "--redraw=false"]
    train("ctrlworld", tmp_path / "a", *words, "--lr=0.05")
    mix = ["--data", lerobot_v2(tmp_path / "arm", width=5), "world:push:6", "--data_weights", 1, 3]
    train("ctrlworld", tmp_path / "b", *words, "--init", tmp_path / "a/best.pt", *mix, "--max_steps=0")
    after, _ = predictions(tmp_path / "b/best.pt", "dataset 1, 2 actions")
    torch.testing.assert_close(after, predictions(tmp_path / "a/best.pt")[0], atol=1, rtol=0)


def test_a_named_robot_keeps_its_statistics_with_a_warning_and_the_others_stay(train, tmp_path):
    for name, length in (("old", 20), ("new", 50)):
        info = lerobot_v2(tmp_path / name, length=length) / "meta/info.json"
        info.write_text(json.dumps(json.loads(info.read_text()) | {"robot_type": "arm"}))
    train("ctrlworld", tmp_path / "a", "--data", "world:push:6", tmp_path / "old")
    done = train("ctrlworld", tmp_path / "b", "--init", tmp_path / "a/best.pt", "--data", tmp_path / "new")
    assert "of the actions of arm, 2 actions are outside the range of --init" in done.text
    assert "skipped" not in done.text
    before, after = (WorldModel.load(tmp_path / name / "best.pt").trained.embodiments for name in "ab")
    assert after == before and next(iter(after)) == "arm, 2 actions"


def test_known_discrete_actions_keep_their_places_and_new_ones_follow(train, tmp_path):
    for name, choices in (("old", [1, 3]), ("new", [0, 3])):
        dataset(tmp_path / f"{name}.h5", np.resize(choices, (100, 1)))
    train("ctrlworld", tmp_path / "a", "--data", tmp_path / "old.h5")
    train("ctrlworld", tmp_path / "b", "--init", tmp_path / "a/best.pt", "--data", tmp_path / "new.h5")
    assert WorldModel.load(tmp_path / "b/best.pt").action_choices == [[1], [3], [0]]


def test_the_jepa_keeps_its_statistics_too(train, tmp_path, cache_dir):
    train("jepa", tmp_path / "a")
    words = ["--init", tmp_path / "a/best.pt", "--data", gentle(tmp_path / "d.h5"), "--cache", cache_dir]
    words += ["--max_steps=1", "--frame_stride=5", "--rollout_steps=1", "--eval_batches=1"]
    run("train_jepa.py", *words, "--out", tmp_path / "b")
    run("train_jepa.py", *words, "--out", tmp_path / "c", "--new_embodiment")
    a, b, c = (torch.load(tmp_path / name / "best.pt")["model"]["action_stats"] for name in "abc")
    assert torch.equal(a, b) and c[3].max() <= 0.3


def test_a_datasets_weight_is_its_share_of_the_windows_whatever_its_size(train, tmp_path):
    caches = [SimpleNamespace(lengths=np.array(lengths)) for lengths in ([500, 100], [5])]
    windows = data.Windows(caches, data.whole_episodes(caches), 2)
    windows.weigh_datasets([1, 3])
    rng = np.random.default_rng(0)
    drawn = np.array([[window.dataset, window.episode] for window in (windows.draw(rng) for _ in range(8000))])
    assert drawn.mean(0) == pytest.approx([3 / 4, 1 / 4 * 99 / 598], abs=0.015)
    train("ctrlworld", tmp_path, "--data_weights", 1, 2, status=2).refused("a number for each of the 1 datasets")
