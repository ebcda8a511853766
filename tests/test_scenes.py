import io
import json
import tarfile

import numpy as np
import pytest
from helpers import run
from hypothesis import given
from hypothesis import strategies as st

from sources import open_source
from sources.formats.scenes import frame_lines, parse_scene
from support.errors import InputError

pytestmark = pytest.mark.quick


def header(objects=2):
    body = {"type": "circle", "radius": 9, "material": {"mass": 1, "friction": 0.5, "elasticity": 0.5}}
    wall = {"type": "segment", "p1": {"x": 0, "y": 0}, "p2": {"x": 9, "y": 0}, "friction": 1, "elasticity": 1}
    world = {"gravity": {"x": 0, "y": -981}, "timestep": 1 / 60, "scenario_type": "drop", "static_geometry": [wall]}
    joint = {"type": "PinJoint", "body_a": "static", "body_b": 0, "anchor_a": [1, 2], "anchor_b": [0, 0]}
    return world | {"objects": [body | {"id": index} for index in range(objects)], "constraints": [joint]}


def scene_text(states):
    return "\n".join([json.dumps(header(states.shape[1])), *frame_lines(header(states.shape[1]), states, 1)]) + "\n"


STATES = np.arange(60.0).reshape(5, 2, 6) + 0.5


@given(
    st.integers(0, 99),
    st.integers(1, 200),
    st.integers(1, 4),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n \t\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_scenes_round_trip_however_they_are_saved(seed, frames, objects, newline, encoding):
    states = np.random.default_rng(seed).normal(0, 300, (frames, objects, 6))
    scene, _, last = parse_scene(io.BytesIO(scene_text(states).replace("\n", newline).encode(encoding)), "a")
    np.testing.assert_allclose(scene.states, states, atol=2e-4)
    assert last == frames
    assert scene.objects[0].tolist() == [0, 18, 18, 1, 0.5, 0.5]
    assert scene.joints.tolist() == [[0, -1, 0, 1, 2, 0, 0]]


@given(st.data())
def test_any_value_anywhere_gives_a_finite_scene_or_an_error_with_its_line(data):
    lines = [json.loads(line) for line in scene_text(STATES).splitlines()]
    holder = lines
    key = data.draw(st.integers(0, 2))
    while isinstance(holder[key], (dict, list)) and (holder is lines or data.draw(st.integers(0, 3))):
        holder = holder[key]
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
    holder[key] = data.draw(
        st.sampled_from([None, "x", [], {}, [[]], [{}], True, 10**400, 1e39, -1, 0, np.nan, np.inf])
    )
    try:
        scene = parse_scene(io.BytesIO("\n".join(map(json.dumps, lines)).encode()), "a")[0]
    except InputError as error:
        assert str(error).startswith("a line ")
    else:
        assert all(
            np.isfinite(part).all() for part in (scene.world, scene.objects, scene.statics, scene.joints, scene.states)
        )


def write_archive(path, members):
    with tarfile.open(path, "w:gz", compresslevel=6) as archive:
        for name, raw in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(raw)
            archive.addfile(info, io.BytesIO(raw))


def test_broken_scenes_are_named_by_line_and_the_rest_train(tmp_path):
    good = scene_text(STATES)
    root = tmp_path / "scenes"
    root.mkdir()
    (root / "cut.jsonl").write_text(good[:-40])
    (root / "field.JSONL").write_text(good.replace('"velocity"', '"speed"'))
    members = {f"../../{index}.jsonl": good.encode() for index in range(5)} | {"._0.jsonl": b"\0"}
    write_archive(root / "more.tgz", members | {"nan.jsonl": good.replace("24.5", "NaN").encode()})
    done = run("train_moe.py", "--data", root, "--smoke", cwd=tmp_path)
    assert "cut.jsonl line 6 is not valid JSON" in done.text
    assert "field.JSONL line 2: velocity.x is missing" in done.text
    assert "more.tgz/nan.jsonl line 4: position.x is nan" in done.text
    assert "4 episodes to train on and 1 held out" in done.text
    assert not list(tmp_path.parent.glob("*.jsonl"))
    assert not list(tmp_path.glob("**/0.jsonl"))


@pytest.mark.parametrize(
    "name, size, limit", [("a.jsonl", 40 << 20, "limit of 32 MiB"), ("a.bin", 200 << 20, "200 times")]
)
def test_a_long_line_and_an_archive_bomb_are_refused(tmp_path, name, size, limit):
    write_archive(tmp_path / "a.tar.gz", {name: b"x" * size})
    assert limit in list(open_source(str(tmp_path / "a.tar.gz")).scenes(0))[0]


def test_a_cut_archive_keeps_the_scenes_before_the_cut(tmp_path):
    rng = np.random.default_rng(0)
    write_archive(
        file := tmp_path / "a.tgz", {f"{n}.jsonl": scene_text(rng.random((99, 2, 6))).encode() for n in range(20)}
    )
    file.write_bytes(file.read_bytes()[:-20_000])
    *scenes, reason = open_source(str(file)).scenes(0)
    assert len(scenes) > 10
    assert "a.tgz is not read to its end" in reason
