"""HDF5, zarr, npz, RLDS and Lance, as their own libraries write them."""

import json
import shutil

import h5py
import numpy as np
import pytest
import zarr
from helpers import SHARED, assert_aligned, check, jpeg, numbered, numbers_of, real_data, run, write_video
from PIL import Image

import data
from sources import open_source
from support.errors import InputError

pytestmark = pytest.mark.quick


def replay_buffer(path, version=2, convert=lambda frames: frames, ends=(7, 12, 30)):
    """Row n shows the number n, and its action and state are n too."""
    root = zarr.open_group(path, mode="w", zarr_format=version)
    numbers = np.arange(30, dtype=np.float32)[:, None]
    columns = {"img": convert(np.stack([numbered(n) for n in range(30)])), "action": numbers, "state": numbers}
    for name, rows in columns.items():
        root.create_array(f"data/{name}", data=rows, chunks=(4, *rows.shape[1:]))
    root.create_array("meta/episode_ends", data=np.array(ends))
    return path


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("convert", [np.uint8, np.float32, lambda frames: frames / 255], ids=["u8", "255", "1"])
def test_frames_actions_and_states_stay_in_step(tmp_path, cached, version, convert):
    replay_buffer(tmp_path / "data/a.zarr", version, convert)
    cache = cached(tmp_path / "data")
    assert cache.lengths.tolist() == [7, 5, 18]
    assert numbers_of(cache.frames(1)[:, 0]) == [7, 8, 9, 10, 11]
    assert cache.actions(1)[1:].ravel().tolist() == [7, 8, 9, 10]
    assert cache.state(1).ravel().tolist() == [7, 8, 9, 10, 11]


@pytest.mark.parametrize("chunk", ["img/2.0.0.0", "action/2.0"])
@pytest.mark.parametrize("harm", ["cut", "missing"])
def test_an_episode_with_a_bad_chunk_or_a_bad_end_is_skipped_by_name(tmp_path, chunk, harm):
    path = replay_buffer(tmp_path / "a.zarr", ends=(7, 12, 30, 35))
    file = path / "data" / chunk
    if harm == "cut":
        file.write_bytes(file.read_bytes()[:10])
    else:
        file.unlink()
    found = data.check(open_source(str(path)))
    assert [reason.split(":")[0] for reason in found["skipped"]] == ["episode_000001", "episode_000003"]


@real_data
def test_the_real_push_t_is_read_as_it_is():
    source = open_source(str(SHARED / "zarr/pusht_cchi_v7_replay.zarr"))
    assert (len(source.names), source.parts[-1][1].rows.stop, source.cameras) == (206, 25_650, ["img"])
    episode = source.episode(3)
    frames = np.stack(list(episode.views["img"]))
    rows, columns = np.nonzero(frames[10, :, :, 2].astype(int) - frames[10, :, :, 0] > 100)  # the blue pusher
    assert np.array([columns.mean(), rows.mean()]) * 512 / 96 == pytest.approx(episode.state[10, :2], abs=8)


# ------------------------------------------------------------------------------------------- every store and layout

LENGTHS = [7, 12, 5]
ENDS = np.cumsum(LENGTHS)
FRAMES = np.stack([numbered(n) for n in range(24)])
COLUMNS = {"camera": FRAMES, "action": np.arange(24.0)[:, None], "reward": np.arange(24.0)}
EPISODES = [{key: rows[end - length : end] for key, rows in COLUMNS.items()} for length, end in zip(LENGTHS, ENDS)]
BOUNDS = {
    "offsets": {"ep_len": np.array(LENGTHS), "ep_offset": ENDS - LENGTHS},
    "ends": {"episode_ends": ENDS},
    "numbers": {"episode_idx": np.repeat([0, 1, 2], LENGTHS)},
    "firsts": {"is_first": np.isin(np.arange(24), ENDS - LENGTHS)},
    "lasts": {"terminals": np.arange(24) == 6, "timeouts": np.arange(24) == 18},
}


def write_store(path, columns, **attributes):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npz":
        return np.savez_compressed(path, **columns)
    if path.suffix in (".h5", ".hdf5"):
        with h5py.File(path, "w") as file:
            file.update(columns)
            return file.attrs.update(attributes)
    store = zarr.storage.ZipStore(path, mode="w") if path.suffix == ".zip" else zarr.storage.LocalStore(path)
    with store:
        root = zarr.open_group(store, mode="w", zarr_format=2 if path.suffix == ".zip" else 3)
        for key, rows in columns.items():
            root.create_array(key, data=rows)


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("suffix", [".h5", ".zarr", ".zarr.zip", ".npz"])
@pytest.mark.parametrize("layout", [*BOUNDS, "groups", "files"])
def test_every_layout_in_every_store(tmp_path, cached, suffix, layout):
    root = tmp_path / "d"
    if layout == "files":
        for number, episode in zip((8, 9, 10), EPISODES):
            write_store(root / f"episode_{number}{suffix}", episode)
    elif layout == "groups":
        groups = {f"data/demo_{8 + e}/{key}": rows for e, own in enumerate(EPISODES) for key, rows in own.items()}
        write_store(root / f"a{suffix}", groups)
    else:
        write_store(root / f"a{suffix}", COLUMNS | BOUNDS[layout])
    cache = cached(root)
    assert_aligned(cache, LENGTHS)
    are_for_arriving = (suffix, layout) == (".npz", "firsts") or layout == "offsets"  # Dreamer, stable-worldmodel
    assert cache.reward(2).tolist() == ([19, 20, 21, 22, 23] if are_for_arriving else [0, 19, 20, 21, 22 + 23])


def stacked(frames, count, newest_last=True):
    rows = np.maximum(np.arange(len(frames))[:, None] - np.arange(count)[:: -1 if newest_last else 1], 0)
    return frames[rows]  # (T, count, ...)


def padded_jpegs(frames):
    return np.stack([np.frombuffer(jpeg(frame).ljust(2000, b"\0"), np.uint8) for frame in frames])


PICTURES = {
    "channels first": FRAMES.transpose(0, 3, 1, 2),
    "grey": FRAMES[..., 0],
    "rgba": np.concatenate([FRAMES, np.full_like(FRAMES[..., :1], 255)], -1),
    "centred floats": FRAMES / 127.5 - 1,
    "padded jpeg": padded_jpegs(FRAMES),
    "jpeg of its own length": np.array([np.frombuffer(jpeg(f), np.uint8) for f in FRAMES], h5py.vlen_dtype(np.uint8)),
    "four grey frames": stacked(FRAMES[..., 0], 4),
    "three grey frames, as if rgb": stacked(FRAMES[..., 0], 3).transpose(0, 2, 3, 1),
    "three grey frames, newest first": stacked(FRAMES[..., 0], 3, newest_last=False),
    "three colour frames": stacked(FRAMES.transpose(0, 3, 1, 2), 3).reshape(24, 9, 32, 32),
    "a stack on an axis of its own": stacked(FRAMES, 2),
}


@pytest.mark.parametrize("kind", PICTURES)
def test_pictures_however_they_are_stored(tmp_path, cached, kind):
    write_store(tmp_path / "a.h5", COLUMNS | BOUNDS["offsets"] | {"camera": PICTURES[kind]})
    cache = cached(tmp_path / "a.h5")
    assert_aligned(cache, LENGTHS)
    assert np.abs(cache.frames(1)[:, 0].astype(int) - FRAMES[7:19].transpose(0, 3, 1, 2)).max() <= 2


def test_depth_and_what_is_no_picture_of_the_present_are_named_and_left_out(tmp_path):
    others = {"range": np.ones((24, 32, 32), np.float32), "front_seg": FRAMES, "next_obs/camera": FRAMES}
    noise = np.random.default_rng(0).integers(256, size=(24, 5, 32, 32), dtype=np.uint8)
    write_store(tmp_path / "a.h5", COLUMNS | BOUNDS["offsets"] | others | {"mixed": noise})
    found = check(tmp_path / "a.h5")
    assert found["cameras"] == ["camera", "mixed"]
    assert sorted(note.split()[0] for note in found["notes"]) == sorted(others)
    assert "neither colours nor recent frames" in found["skipped"][0]
    assert check(tmp_path / "a.h5", cameras=["range"])["episodes"] == 3


def test_libero_is_turned_over_and_keeps_its_words_its_rate_and_robomimics_split(tmp_path, cached):
    with h5py.File(tmp_path / "a_demo.hdf5", "w") as file:
        for number, episode in enumerate(EPISODES):
            file[f"data/demo_{number}/obs/agentview_rgb"] = episode["camera"][:, ::-1]
            file[f"data/demo_{number}/actions"] = episode["action"] - 1  # which led to the row's picture
            file[f"data/demo_{number}/states"] = episode["action"] - 1
        file["mask/valid"] = np.array([b"demo_0"])
        file["data"].attrs["macros_image_convention"] = "opengl"
        file["data"].attrs["problem_info"] = json.dumps({"language_instruction": "put the bowl away"})
        file["data"].attrs["env_args"] = json.dumps({"env_kwargs": {"control_freq": 20}})
    cache = cached(tmp_path / "a_demo.hdf5", cameras=["agentview_rgb"])
    assert_aligned(cache, LENGTHS)
    assert (cache.source.fps, cache.index["instruction"][0]) == (20, "put the bowl away")
    assert cache.held_out().tolist() == [True, False, False]
    np.testing.assert_array_equal(cache.state(2).ravel(), [19, 20, 21, 22, np.nan])


def test_an_episode_with_a_last_look_keeps_it_and_one_with_other_counts_is_skipped(tmp_path, cached):
    """Minari and ManiSkill store one observation more than actions."""
    columns = {}
    for number, (episode, fewer) in enumerate(zip(EPISODES, (1, 1, -3))):
        columns[f"episode_{number}/observations"] = episode["camera"]
        columns[f"episode_{number}/actions"] = episode["action"][0] + np.arange(len(episode["camera"]) - fewer)
    write_store(tmp_path / "main_data.hdf5", columns)
    assert_aligned(cached(tmp_path / "main_data.hdf5"), LENGTHS[:2])


def test_dreamer_v2s_actions_lead_to_their_own_row(tmp_path, cached):
    for number, episode in enumerate(EPISODES):
        actions = np.concatenate([[[0.0]], episode["action"][:-1]])
        write_store(tmp_path / f"d/{number}.npz", episode | {"action": actions, "discount": np.ones(len(actions))})
    assert_aligned(cached(tmp_path / "d"), LENGTHS)


def test_a_dreamer_v3_chunk_ends_where_its_name_says(tmp_path, cached):
    write_store(tmp_path / "d/20240101T120000F000000-abc-def-19.npz", COLUMNS | BOUNDS["firsts"])
    assert_aligned(cached(tmp_path / "d"), LENGTHS[:2])


@pytest.mark.parametrize("media", ["pixels/ep_{e}_step_{t}.png", "pixels/ep_{e}.mp4"])
def test_stable_worldmodels_folders(tmp_path, cached, media):
    for key, rows in (BOUNDS["offsets"] | {"action": COLUMNS["action"]}).items():
        write_store(tmp_path / f"d/{key}.npz", {"arr_0": rows})
    for number, episode in enumerate(EPISODES):
        write_media(tmp_path / "d", media, number, episode["camera"])
    assert_aligned(cached(tmp_path / "d", cameras=["pixels"]), LENGTHS)


def write_media(root, pattern, number, frames):
    if pattern.endswith(".mp4"):
        return write_video(root / pattern.format(e=number), list(frames))
    for t, frame in enumerate(frames):
        path = root / pattern.format(e=number, t=t)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(frame).save(path)


@pytest.mark.parametrize(
    "store, media",
    [
        ("episode_{e}.h5", "episode_{e}_top.mp4"),
        ("data/episode_{e}.npz", "videos/top/episode_{e}.mp4"),
        ("take{e}/rows.h5", "take{e}/top/{t}.png"),
        ("{e}.npz", "top/{e}.mp4"),
    ],
)
def test_videos_and_images_beside_a_file_for_each_episode(tmp_path, cached, store, media):
    for number, episode in enumerate(EPISODES):
        write_store(tmp_path / "d" / store.format(e=number), {"action": episode["action"]})
        write_media(tmp_path / "d", media, number, episode["camera"])
    assert_aligned(cached(tmp_path / "d", cameras=["top"]), LENGTHS)


def test_raw_droid_names_its_cameras_by_role_and_lacks_a_last_frame(tmp_path, cached):
    for number, episode in enumerate(EPISODES):
        folder = tmp_path / f"d/success/take_{number}"
        rows = np.concatenate([episode["action"], [[99]]])
        columns = {f"action/{name}": rows for name in ("cartesian_position", "gripper_position", "joint_velocity")}
        write_store(folder / "trajectory.h5", columns, success=True)
        serials = {"wrist_cam_serial": str(20 - 10 * number), "ext1_cam_serial": "15"}
        (folder / "metadata_x.json").write_text(json.dumps(serials | {"current_task": "wipe"}))
        write_video(folder / f"recordings/MP4/{serials['wrist_cam_serial']}.mp4", list(episode["camera"]))
        write_video(folder / "recordings/MP4/15.mp4", [numbered(99)] * len(episode["camera"]))
    cache = cached(tmp_path / "d", cameras=["wrist", "ext1"])
    assert_aligned(cache, LENGTHS)
    assert (cache.index["action_dim"][0], cache.index["instruction"][0], cache.index["success"][0]) == (2, "wipe", True)


def test_a_stray_array_file_does_not_hide_videos_and_pickles_are_never_read(tmp_path):
    write_video(tmp_path / "d/a.mp4", list(FRAMES))
    write_store(tmp_path / "d/calibration.npz", {"matrix": np.eye(3), "notes": np.array([{}], object)})
    assert check(tmp_path / "d")["format"] == "videos"


def test_umis_jpeg_xl_frames(tmp_path, cached):
    from imagecodecs.numcodecs import Jpegxl, register_codecs

    register_codecs(verbose=False)
    root = zarr.open_group(tmp_path / "b.zarr", mode="w", zarr_format=2)
    root.create_array(
        "data/camera0_rgb", data=FRAMES, chunks=(1, 32, 32, 3), compressors=Jpegxl(level=99, numthreads=1)
    )
    root.create_array("data/robot0_eef_pos", data=COLUMNS["action"])
    root.create_array("meta/episode_ends", data=ENDS)
    shutil.make_archive(tmp_path / "umi.zarr", "zip", tmp_path / "b.zarr")
    done = run("data.py", "check", tmp_path / "umi.zarr.zip")  # a process that has not registered the codec
    assert "choose with --action_keys from: robot0_eef_pos" in done.text
    assert_aligned(cached(tmp_path / "umi.zarr.zip", action_keys=["robot0_eef_pos"]), LENGTHS)


# ---------------------------------------------------------------------------------------------------- RLDS and Lance


def write_rlds(root):
    from tfrecord import TFRecordWriter

    def group(**features):
        return {"featuresDict": {"features": features}}

    def tensor(*shape, encoding="none"):
        return {"tensor": {"shape": {"dimensions": list(map(str, shape))}, "dtype": "float32", "encoding": encoding}}

    steps = group(action=tensor(1), observation=group(image={"image": {}}, state=tensor(1, encoding="bytes")))
    steps["featuresDict"]["features"]["language_instruction"] = {"text": {}}
    root.mkdir(parents=True)
    (root / "features.json").write_text(json.dumps(group(steps={"sequence": {"feature": steps}})))
    writer = TFRecordWriter(str(root / "arm-train.tfrecord-00000-of-00001"))
    for episode in EPISODES:
        record = {
            "steps/action": (episode["action"].ravel().tolist(), "float"),
            "steps/observation/image": ([jpeg(frame) for frame in episode["camera"]], "byte"),
            "steps/observation/state": ([np.float32(row).tobytes() for row in episode["action"]], "byte"),
            "steps/language_instruction": ([b"wave"] * len(episode["action"]), "byte"),
        }
        writer.write(record)
    writer.close()
    return root / "arm-train.tfrecord-00000-of-00001"


def test_rlds_is_read_without_tensorflow_and_a_bad_record_is_skipped(tmp_path, cached):
    shard = write_rlds(tmp_path / "arm/1.0.0")
    cache = cached(tmp_path / "arm")
    assert_aligned(cache, LENGTHS)
    assert (cache.source.name, cache.index["instruction"][0]) == ("arm", "wave")
    assert cache.state(2).ravel().tolist() == [19, 20, 21, 22, 23]
    raw = bytearray(shard.read_bytes()[:-9])
    raw[100] ^= 1
    shard.write_bytes(raw)
    flipped, cut = check(tmp_path / "arm")["skipped"]
    assert "checksum is wrong" in flipped
    assert "cut short" in cut
    features = shard.with_name("features.json")
    features.write_text(features.read_text().replace("float32", "floaty"))
    with pytest.raises(InputError, match="features.json is damaged"):
        check(tmp_path / "arm")


@real_data
def test_the_real_bridge_sample_keeps_its_words(cached):
    cache = cached(SHARED / "rlds", cameras=["image_0"])
    assert (len(cache.lengths), cache.index["action_dim"][0]) == (50, 7)
    assert any(cache.index["instruction"])


def test_lance_as_stable_worldmodel_lays_it_out(tmp_path, cached):
    import lance
    import pyarrow

    columns = {
        "episode_idx": np.repeat([3, 4, 6], LENGTHS),
        "step_idx": np.concatenate([np.arange(length) for length in LENGTHS]),
        "pixels": [jpeg(frame) for frame in FRAMES],
        "action": pyarrow.FixedSizeListArray.from_arrays(np.arange(24, dtype=np.float32), 1),
        "task": ["wave"] * 24,
    }
    lance.write_dataset(pyarrow.table(columns), tmp_path / "d/arm.lance", max_rows_per_file=10)
    cache = cached(tmp_path / "d")
    assert_aligned(cache, LENGTHS)
    assert (cache.held_out().tolist(), cache.index["instruction"][0]) == ([False, True, False], "wave")
