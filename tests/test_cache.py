import os
import signal
from argparse import Namespace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import lerobot_v2, numbered, numbers_of, run, v2_files, write_video
from hypothesis import assume, given
from hypothesis import strategies as st

import data
from support.errors import InputError, ReadFailed
from support.frozen.codecs import TokenizerCodec
from support.storage import store
from tools.bench.caches import hdf5_file
from train_tokenizer import Tokenizer


def fake_cache(lengths):
    lengths = np.array(lengths)
    held = np.arange(len(lengths)) % 10 == 4
    return SimpleNamespace(lengths=lengths, held_out=lambda: held, source=SimpleNamespace(name="fake", side=""))


@given(st.lists(st.lists(st.integers(1, 40), min_size=1, max_size=25), min_size=1, max_size=3), st.integers(1, 6))
def test_windows_stay_in_their_episode_and_no_frame_is_in_both_splits(datasets, span):
    assume(all(max(lengths) >= 2 * span for lengths in datasets))
    frames = []
    rng = np.random.default_rng(0)
    for windows in data.split([fake_cache(lengths) for lengths in datasets], span):
        every = windows.spread(len(windows))
        places = {(w.dataset, w.episode, w.start) for w in every}
        assert len(places) == len(windows) > 0
        assert {w.dataset for w in every} == set(range(len(datasets)))
        assert all(0 <= w.first <= w.start <= w.end - span and w.end <= datasets[w.dataset][w.episode] for w in every)
        assert {(w.dataset, w.episode, w.start) for w in (windows.draw(rng) for _ in range(50))} <= places
        frames.append({(d, e, start + t) for d, e, start in places for t in range(span)})
    assert not frames[0] & frames[1]


@given(st.integers(0, 2**32 - 1), st.integers(0, 10**6), st.sampled_from([1, 2, 3]), st.sampled_from([1, 2, 4]))
def test_a_steps_draws_depend_on_the_total_batch_alone(seed, step, ranks, accumulation):
    def draws(ranks, accumulation, start):
        args = Namespace(
            seed=seed, batch_size=24 // ranks // accumulation, grad_accum=accumulation, num_workers=ranks - 1
        )
        by_rank = []
        for rank in range(ranks):
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("RANK", str(rank))
                patch.setenv("WORLD_SIZE", str(ranks))
                batches = data.Batches(lambda rng: {"x": rng.random()}, args, torch.device("cpu"), start)
                by_rank.append([next(batches) for _ in range(step + 2 - start)][-1])
                batches.close()
        return [x for micro in zip(*by_rank) for batch in micro for x in batch["x"].tolist()]

    assert draws(ranks, accumulation, step) == draws(1, 1, step + 1)
    assert len(set(draws(1, 1, step))) == 24


def test_no_change_reuses_a_stale_cache(tmp_path, cached, tokenizer):
    root = lerobot_v2(tmp_path / "d", cameras=("cam", "other"))
    models = [Tokenizer.load(tokenizer) for _ in range(2)]
    models[1].encoder.latents.data[0, 0] += 1e-3
    variants = [{}, {"size": (16, 16)}, {"cameras": ["cam"]}, {"cameras": ["other", "cam"]}, {"frame_stride": 2}]
    variants += [
        {"fit": "pad"},
        {"max_episodes": 2},
        *({"codec": TokenizerCodec(m, torch.device("cpu"))} for m in models),
    ]
    assert len({cached(root, **variant).folder for variant in variants * 2}) == len(variants)
    video = v2_files(root, 0)[1]
    before = video.stat()
    write_video(video, [numbered(200 + n) for n in range(20)])
    os.utime(video, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` would
    assert numbers_of(cached(root).frames(0)[0, 0]) == 200


@pytest.mark.parametrize("keep", [0, 200, -1])
def test_an_empty_or_half_written_file_never_counts_as_done(tmp_path, cached, keep):
    root = lerobot_v2(tmp_path / "d")
    file = cached(root).folder / "000/000003.npy"
    whole = file.read_bytes()
    file.write_bytes(whole[:keep])
    assert numbers_of(cached(root).frames(3)[:, 0]) == list(range(60, 80))
    assert file.read_bytes() == whole


def test_a_build_that_is_killed_continues(tmp_path, cached):
    root = lerobot_v2(tmp_path / "d", episodes=8)
    kill = """
import os
from support import ranks
from support.storage import store
ranks.cores = lambda: 1
add = store.RowWriter.add
frames = iter(range(999))
store.RowWriter.add = lambda self, rows: os.kill(os.getpid(), 9) if next(frames) == 70 else add(self, rows)
"""
    words = ["frames", root, "--H=32", "--W=32", "--frame_stride=1", "--cache", tmp_path / "cache"]
    run("data.py", *words, prelude=kill, status=-signal.SIGKILL)
    assert "caching 5 of 8" in run("data.py", *words).text
    assert [numbers_of(cached(root).frames(e)[0, 0]) for e in range(8)] == list(range(0, 160, 20))


def test_shards_and_ranks_build_the_same_cache(tmp_path):
    words = ["frames", lerobot_v2(tmp_path / "d"), "--num_shards=2", "--cache"]
    assert "waiting for its other shards" in run("data.py", *words, tmp_path / "a", "--shard=1").text
    assert "is complete" in run("data.py", *words, tmp_path / "a", "--shard=0").text
    run("data.py", *words, tmp_path / "b", ranks=2)
    a, b = ([file.read_bytes() for file in sorted((tmp_path / name).rglob("*.npy"))] for name in "ab")
    assert len(a) == 5 + 4  # the episodes and the tables
    assert a == b


@pytest.mark.parametrize("limit, still_open, opened", [(256, 128, 800), (1024, 400, 400)])
def test_open_files_stay_within_half_of_their_limit_and_are_not_opened_again(limit, still_open, opened, tmp_path):
    hdf5_file(tmp_path / "a.h5", 400)
    (tmp_path / "read.py").write_text(f"""
import os, resource
from argparse import Namespace
resource.setrlimit(resource.RLIMIT_NOFILE, ({limit}, {limit}))
import data
from support.storage.store import mapped

args = Namespace(cache="cache", frame_stride=1, fit="crop", max_episodes=0, min_usable=0.5)
cache = data.EpisodeCache(data.open_source("a.h5"), args, (8, 8)).prepare()
mapped.cache_clear()
before = len(os.listdir("/dev/fd"))
assert sum(len(cache.frames(episode)) for episode in [*range(400)] * 2) == 3200
assert len(os.listdir("/dev/fd")) - before <= {still_open}
assert mapped.cache_info().misses == {opened}
""")
    run(tmp_path / "read.py", cwd=tmp_path)


def test_a_cache_larger_than_the_disk_is_refused_first(tmp_path, cached, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=100_000))
    with pytest.raises(InputError, match="the cache needs"):
        cached(lerobot_v2(tmp_path / "d"))
    assert not list(tmp_path.glob("cache/**/*.npy"))


@given(st.lists(st.integers(0, 4), max_size=3), st.sampled_from(["u1", "f2", ">f4", "i8"]), st.sampled_from("CF"))
def test_an_array_is_mapped_as_numpy_loads_it_and_a_cut_file_is_named(tmp_path_factory, shape, dtype, order):
    file = tmp_path_factory.mktemp("array") / "a.npy"
    np.save(file, np.arange(np.prod(shape)).reshape(shape).astype(dtype, order=order))
    whole = file.read_bytes()
    file.write_bytes(whole + b"a trailer")
    np.testing.assert_array_equal(store.map_array(file), np.load(file), strict=True)
    assert not store.map_array(file).flags.writeable
    for length in (0, 9, 40, len(whole) - 1):
        file.write_bytes(whole[:length])
        with pytest.raises(ReadFailed, match="a.npy"):
            store.map_array(file)
