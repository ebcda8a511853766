"""The physics model's default encoding, and the geometry under it."""

import dataclasses
import math

import numpy as np
import pymunk
import pytest
import torch
from helpers import summary
from test_scenes import STATES, scene_text

import train_moe
from sources.formats.scenes import Scene
from sources.worlds.physics import KINDS, make_scene
from sources.worlds.shapes import Box, Shapes, passes_through, separation
from train_moe import PhysicsLM, RelativeEncoding

ENCODING = RelativeEncoding()


def gathered(scene, frame):
    found = train_moe.gather_frame(ENCODING, scene, Shapes(scene), scene.states[frame - 1 : frame + 1])
    found["next"] = scene.states[frame + 1]
    return {name: torch.from_numpy(value) for name, value in found.items()}


def balls(places, statics=(), frames=3):
    """Of radius 10, at rest."""
    states = np.zeros((frames, len(places), 6), np.float32)
    states[..., :2] = places
    objects = np.tile(np.float32([0, 20, 20, 1, 0.5, 0.5]), (len(places), 1))
    statics = np.float32(statics).reshape(-1, 7)
    return Scene("", np.float32([0, -981, 1 / 60]), objects, statics, np.zeros((0, 7), np.float32), states)


def random_shape(rng):
    """As pymunk has it, and as we do."""
    body = pymunk.Body(1, 1)
    body.position = tuple(rng.uniform(-20, 20, 2))
    body.angle = rng.uniform(0, math.tau)
    width, height = rng.uniform(10, 40, 2)
    is_box = rng.random() < 0.5
    shape = pymunk.Poly.create_box(body, (width, height)) if is_box else pymunk.Circle(body, width / 2)
    shape.cache_bb()
    sizes = [width / 2, height / 2, 0] if is_box else [0, 0, width / 2]
    return body, shape, Box.of(torch.tensor(body.position), torch.tensor(body.angle), torch.tensor(sizes).float())


def test_overlaps_and_normals_are_pymunks():
    rng = np.random.default_rng(0)
    overlaps = 0
    for _ in range(200):
        own_body, own_shape, own = random_shape(rng)
        other_body, other_shape, other = random_shape(rng)
        gap, normal = separation(own, other)
        space = pymunk.Space()
        space.add(own_body, own_shape)
        touches = space.shape_query(other_shape)
        assert bool(touches) == (gap < 0)
        if touches:
            contact = touches[0].contact_point_set
            if len(contact.points) == 1:
                assert -gap.item() == pytest.approx(abs(contact.points[0].distance), abs=0.01)
            assert normal.tolist() == pytest.approx(list(contact.normal), abs=0.01)
            overlaps += 1
    assert 50 < overlaps < 190


@pytest.mark.parametrize("seed", range(len(KINDS)))
def test_tokens_round_trip_and_values_hold_nothing_of_the_future(seed):
    scene = make_scene(seed)
    for frame in range(1, 98, 6):
        found = gathered(scene, frame)
        tokens = ENCODING.tokens(found)
        truth = found.pop("next")
        values, basis = ENCODING.describe(found)
        assert values.equal(tokens["values"])
        assert tokens["ids"][:, 1:].equal(tokens["targets"][:, :-1])
        decoded = ENCODING.decode(found, basis, tokens["targets"])
        change = (truth - found["states"][:, 0])[:, 2:4].norm(dim=1)
        assert ((decoded - truth)[:, 2:4].norm(dim=1) <= 0.025 * change + 0.02 * basis.speed / 16).all()
        misplaced = (decoded - truth)[:, :2].T
        along_normal, along_tangent = basis.parts(misplaced)
        assert along_normal.abs().max() < 0.25
        assert along_tangent.abs().max() < 2  # no token says how a second overlap shifts it


def transformed(scene, angle, mirror, shift):
    """Of a scene with no joints and no round static shapes."""
    matrix = np.float32([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]]) * [[mirror], [1]]
    world, statics, states = scene.world.copy(), scene.statics.copy(), scene.states.copy()
    world[:2] = world[:2] @ matrix
    statics[:, 1:5] = (statics[:, 1:5].reshape(-1, 2) @ matrix + shift).reshape(-1, 4)
    states[..., :2] = states[..., :2] @ matrix + shift
    states[..., 2:4] = states[..., 2:4] @ matrix
    states[..., 4:] *= mirror
    states[..., 4] += angle
    return dataclasses.replace(scene, world=world, statics=statics, states=states)


@pytest.mark.parametrize("kind", ["head_on", "ramp"])
@pytest.mark.parametrize("angle, mirror", [(0, 1), (1.1, 1), (0, -1), (4.0, -1)])
def test_a_bounce_is_the_same_sentence_wherever_it_is_and_however_it_is_turned(kind, angle, mirror):
    scene = make_scene(KINDS.index(kind))
    hardest = np.abs(np.diff(scene.states[:, 0, 2])).argmax()
    here = ENCODING.tokens(gathered(scene, hardest))
    there = ENCODING.tokens(gathered(transformed(scene, angle, mirror, (-900, 250)), hardest))
    assert (here["targets"][0, 0] - train_moe.BINS // 2) > 50  # a bounce, not a fall
    assert (here["targets"][0] - there["targets"][0]).abs().max() <= 1
    torch.testing.assert_close(here["values"][0], there["values"][0], atol=0.01, rtol=0)


def test_an_object_among_thousands_sees_what_it_would_among_its_neighbours_alone():
    rng = np.random.default_rng(0)
    places = np.mgrid[:50, :40].reshape(2, -1).T * 22 + rng.uniform(-2, 2, (2000, 2))
    found = gathered(balls(places), 1)
    values, _ = ENCODING.describe(found)
    assert found["states"].shape == (2000, 1 + ENCODING.CANDIDATES, 6)
    for index in rng.integers(2000, size=10):
        nearest = np.linalg.norm(places - places[index], axis=1).argsort()[:9]
        alone, _ = ENCODING.describe(gathered(balls(places[nearest]), 1))
        torch.testing.assert_close(values[index], alone[0])


def test_generation_equals_the_training_pass_and_keeps_scenes_apart():
    args = train_moe.parse_args(["--d_model=32", "--d_expert=48"])
    model = PhysicsLM(args, True, ENCODING.features).eval()
    for layer in model.layers:
        torch.nn.init.normal_(layer.attention.out.weight, std=0.3)
    scenes = [make_scene(seed) for seed in (2, 5, 6)]
    before = [dataclasses.replace(scene, states=scene.states[:41]) for scene in scenes]
    for scene, generated in zip(scenes, train_moe.generate(model, ENCODING, before, 1, args.seq_len)):
        found = gathered(scene, 40)
        values, basis = ENCODING.describe(found)
        ids = torch.full((len(values), 1), ENCODING.START)
        for length in range(1, train_moe.SENTENCE + 1):
            logits = model.hidden(ids, values[:, :length])[0][:, -1] @ model.embed.weight.T
            ids = torch.cat([ids, train_moe.median_bin(logits)[:, None]], 1)
        np.testing.assert_allclose(generated[0], ENCODING.decode(found, basis, ids[:, 1:]), atol=1e-3)


@pytest.mark.parametrize(
    "path, passes",
    [
        ([(0, 50), (0, -50)], True),  # over a wall, between two frames
        ([(0, 50), (0, 3), (0, 50)], False),  # deep into it, and back
        ([(150, 50), (150, -50)], False),  # past its end
        ([(-50, 200), (50, 205)], True),  # through the other ball
        ([(-50, 215), (50, 215)], False),  # which it only grazes
    ],
)
def test_passing_through(path, passes):
    scene = balls([(0, 0), (0, 200)], [0, -100, 0, 100, 0, 1, 1], len(path))
    scene.states[:, 0, :2] = path
    assert passes_through(scene, scene.states)[0] == passes


def test_a_second_dataset_of_held_out_types_alone_is_scored_and_not_trained_on(train, tmp_path):
    scenes = tmp_path / "scenes"
    scenes.mkdir()
    (scenes / "a.jsonl").write_text(scene_text(STATES))
    done = train("moe", tmp_path / "run", "--data", "world:physics:50", scenes, "--holdout_types=drop", "--max_steps=1")
    scores = summary(tmp_path / "run")["eval"]
    assert "none of its episodes is trained on" in done.text
    assert scores["unseen/error_px_copy"] == pytest.approx(scores["type/drop/error_px_copy"])
    assert scores["unseen/error_px_copy"] == pytest.approx(1.5 * 12 * math.sqrt(2))  # it moves by (12, 12) a frame


@pytest.mark.parametrize("encoding", ["relative", "numeric"])
def test_padding_does_not_count_toward_the_token_budget(train, tmp_path, encoding):
    words = ["--max_steps=0", "--token_budget=20000", "--batch_size=8", "--seq_len=512", "--tokenizer", encoding]
    train("moe", tmp_path, *words)
    result = summary(tmp_path)
    padded = result["step"] * 8 * 512
    assert result["tokens_seen"] == pytest.approx(20000, rel=0.2)
    assert result["tokens_seen"] == padded if encoding == "relative" else result["tokens_seen"] < 0.7 * padded
