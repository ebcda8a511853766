"""Running the real command lines, and making small datasets."""

import gc
import hashlib
import io
import json
import multiprocessing
import os
import re
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import h5py
import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("FLATWORLD_TEST_DATA", ROOT.parent / "shared/data"))
PEERS = os.environ.get("FLATWORLD_PEERS")  # the benchmarks' cache/peers, for the tests that compare with a peer
real_data = pytest.mark.skipif(not SHARED.is_dir(), reason=f"the optional real data are not in {SHARED}")
NASTY = "<img src=x onerror=alert(1)>'s"
# Where a processor has bfloat16, Muon iterates in it, and magnifies differences in rounding a thousandfold.
IN_FLOAT32 = "from support import ranks; ranks.has_bf16 = lambda device: False"
COMMIT = "a" * 40  # of all that the stand-in for the hub has
STAGES = ["tokenizer", "ctrlworld", "jepa", "moe"]
SMALL = {
    "tokenizer": "--data world:push:6 --arch anchored --H 32 --W 32 --n_latents 4 --d_model 32 --mae_p_max 0.5",
    "ctrlworld": "--data world:push:6 --d_model 32 --depth 1 --video_num_chunks 2",
    "jepa": "--data world:tworoom:6 --height 16 --width 16 --history_size 2 --eval_episodes 0",
    "moe": "--data world:physics:50 --d_model 32 --d_expert 32 --depth 2 --horizon 2",
    # The architectures that the defaults choose
    "tokenizer/points": "--data world:push:6 --arch points --H 32 --W 32 --n_latents 4 --d_model 16",
    "ctrlworld/mlp": "--data world:push:6 --d_model 32 --depth 1 --video_num_chunks 2 --train_chunks 4",
    "jepa/points": "--data world:push:6 --encoder points --height 16 --width 16 --eval_episodes 0",
}

# Importing torch takes longer than most tests. Each command is still a process of its own, with its own argv, signals
# and exit status, but forked from one that has done the imports.
FORK = multiprocessing.get_context("forkserver")
FORK.set_forkserver_preload(
    ["torch._dynamo", "torch.utils.flop_counter", "av", "pyarrow.parquet", "pytest"]
    + ["h5py", "hdf5plugin", "pymunk", "einops", "filelock", "gymnasium", "scipy.stats"]
    + ["diffusers.models.autoencoders", "diffusers.models.unets", "transformers.models.auto.tokenization_auto"]
)


def child(argv, env, cwd, log, prelude):
    gc.freeze()  # looking through the parent's objects would copy their pages
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    sys.argv = argv
    sys.path.insert(0, os.path.dirname(argv[0]))  # as Python does for a script
    exec(prelude, {})
    runpy.run_path(argv[0], run_name="__main__")


@dataclass
class Done:
    statuses: list
    text: str

    def refused(self, *phrases):
        assert set(self.statuses) == {2} and "Traceback" not in self.text, self.text
        assert all(phrase in self.text for phrase in phrases), self.text
        assert self.text.count("error:") == 1, self.text


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run(script, *words, ranks=1, prelude="", status=0, env=None, cwd="."):
    """`prelude` is Python that runs first, to inject a fault. With status=None the caller checks it."""
    argv = [str(ROOT / script), *map(str, words)]
    env = dict(os.environ) | (env or {})
    meeting = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    places = [meeting | {"RANK": str(r), "LOCAL_RANK": str(r)} for r in range(ranks)] if ranks > 1 else [{}]
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        processes = [
            FORK.Process(target=child, args=(argv, env | p, os.path.abspath(cwd), log.name, prelude)) for p in places
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + 400
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        done = Done([process.exitcode for process in processes], log.read())
        for process in processes:
            process.kill()
    assert status is None or set(done.statuses) == {status}, (done.statuses, done.text)
    return done


def start_run_sh(*words, cwd, **variables):
    env = dict(os.environ, PYTHON=sys.executable) | {name: str(value) for name, value in variables.items()}
    command = ["bash", str(ROOT / "run.sh"), *map(str, words)]
    return subprocess.Popen(command, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process):
    try:
        text = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    return Done([process.returncode], text)


def run_sh(*words, cwd, status=0, **variables):
    done = finish(start_run_sh(*words, cwd=cwd, **variables))
    assert status is None or done.statuses == [status], done.text
    return done


def constants(**values):
    """The flag that gives a recipe's constants these values."""
    with tempfile.NamedTemporaryFile("w", suffix=".json", dir=".", delete=False) as file:
        json.dump(values, file)
    return f"--config={os.path.abspath(file.name)}"


def edited_copy(original, target, *replacements):
    """A copy of a script, in which each (old, new) pair has replaced exactly one place."""
    text = original.read_text()
    for old, new in replacements:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    target.write_text(text)
    return target


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def losses(folder):
    return [row["loss"] for row in rows(folder) if "loss" in row]


def peer_python(name):
    if not (PEERS and Path(PEERS, name, "installed").exists()):
        pytest.skip(f"FLATWORLD_PEERS does not name a folder with {name}, as a benchmark's cache/peers is")
    return Path(PEERS, name, "bin/python")


def download(model):
    """The folder of a model from the Hugging Face hub. Everything else in the tests is offline."""
    options = "allow_patterns=['*.json', 'spiece.model', 'model.safetensors'], ignore_patterns='onnx/*'"
    fetch = f"import huggingface_hub; print(huggingface_hub.snapshot_download({model!r}, {options}))"
    env = dict(os.environ, HF_HUB_OFFLINE="0")
    fetched = subprocess.run([sys.executable, "-c", fetch], env=env, capture_output=True, text=True)
    if fetched.returncode:
        pytest.skip(f"{model} cannot be downloaded here")
    return fetched.stdout.strip()


@contextmanager
def serving_as_hub(root, kind, home):
    """A local stand-in for the hub, whose lab/arm has these files. It yields the options of a `run` that asks it."""
    prefix = "/datasets" if kind == "dataset" else ""
    files = {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}
    listing = [
        {"type": "file", "path": name, "size": len(raw), "oid": hashlib.sha1(raw).hexdigest()}
        for name, raw in files.items()
    ]
    info = {"id": "lab/arm", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlparse(self.path).path)
            body = files.get(path.removeprefix(f"{prefix}/lab/arm/resolve/{COMMIT}/"))
            if path.startswith(f"/api/{kind}s/lab/arm"):
                body = json.dumps(listing if "/tree/" in path else info).encode()
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Length", len(body or b""))
            self.send_header("ETag", f'"{hashlib.sha1(body or b"").hexdigest()}"')
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body or b"")

        do_HEAD = do_GET

        def log_message(self, *words):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
        env |= {"HF_HOME": str(home / "hf"), "HF_HUB_CACHE": str(home / "hf/hub")}
        afresh = "import sys; [sys.modules.pop(name) for name in list(sys.modules) if 'huggingface_hub' in name]"
        yield {"env": env, "prelude": afresh, "cwd": home}  # it reads those variables when it is imported
        hub.shutdown()


def numbered(number, height=32, width=32):
    """A frame that still shows its number after lossy coding."""
    frame = np.empty((height, width, 3), np.uint8)
    frame[: height // 2] = number % 16 * 16 + 8
    frame[height // 2 :] = number // 16 % 16 * 16 + 8
    return frame


def numbers_of(frames):
    """From (..., 3, H, W)."""
    height, width = frames.shape[-2:]
    low, high = (np.asarray(frames[..., 0, row, width // 2]).astype(int) // 16 for row in (height // 4, -height // 4))
    return (low + 16 * high).tolist()


def check(path, max_trim=0, **choices):
    import data

    return data.check(data.open_source(str(path), **choices), max_trim=max_trim)


def contents(cache):
    episodes = range(len(cache.lengths))
    return [
        (numbers_of(cache.frames(e)[:, 0]), cache.actions(e).ravel().tolist(), cache.index["instruction"][e])
        for e in episodes
    ]


def assert_aligned(cache, lengths):
    """Frames are numbered straight through, and the action that led to frame n is n − 1."""
    numbers = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    assert [frames for frames, _, _ in contents(cache)] == [part.tolist() for part in numbers]
    assert all(cache.actions(e)[1:, 0, 0].tolist() == part[:-1].tolist() for e, part in enumerate(numbers))


def jpeg(frame):
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "jpeg", quality=95)
    return file.getvalue()


def write_video(path, frames, codec="libx264", pix_fmt="yuv420p", times=None, rate=10, **more):
    """`times` are in ms. `more` may have a rotation, mirrored, the encoder's options, and container_options."""
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    kind = "mp4" if path.suffix.lower() == ".mp4" else None
    options = {"g": "7", "crf": "10"} | more.get("options", {})
    with av.open(str(path), "w", kind, container_options=more.get("container_options", {})) as file:
        stream = file.add_stream(codec, rate=1000 if times else rate, options=options)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = pix_fmt
        if pix_fmt == "gray":
            stream.codec_context.color_range = 2  # full
        if more.get("rotation") or more.get("mirrored"):
            stream.set_display_rotation(more.get("rotation", 0), hflip=more.get("mirrored", False))
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = times[index] if times else index
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


def write_hdf5(path, pixels, actions, lengths):
    """In stable-worldmodel's flat layout."""
    with h5py.File(path, "w") as file:
        file["pixels"] = pixels.astype(np.uint8)
        file["action"] = actions
        file["ep_len"] = lengths
        file["ep_offset"] = np.cumsum(lengths) - lengths


def write_parquet(path, **columns):
    import pyarrow
    import pyarrow.parquet

    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table({name.replace("__", "/"): v for name, v in columns.items()}), path)


def write_info(root, version, cameras=("cam",), **features):
    (root / "meta").mkdir(parents=True, exist_ok=True)
    features = {camera: {"dtype": "video"} for camera in cameras} | (features or {"action": {"dtype": "float32"}})
    info = {"codebase_version": version, "fps": 10, "robot_type": None, "features": features}
    (root / "meta/info.json").write_text(json.dumps(info, indent=1))


def v2_files(root, episode, camera="cam"):
    name = f"episode_{episode:06d}"
    return root / f"data/chunk-000/{name}.parquet", root / f"videos/chunk-000/{camera}/{name}.mp4"


def lerobot_v2(root, episodes=5, length=20, width=2, dtype=np.float32, size=(32, 32), cameras=("cam",)):
    """Frame t of episode e shows the number e × length + t, and every action at that row is the same number."""
    write_info(root, "v2.1", cameras)
    (root / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": "déplace l'objet"}) + "\n")
    lines = [json.dumps({"episode_index": e, "tasks": ["déplace l'objet"], "length": length}) for e in range(episodes)]
    (root / "meta/episodes.jsonl").write_text("\n".join(lines) + "\n")
    for episode in range(episodes):
        numbers = episode * length + np.arange(length)
        actions = list(numbers[:, None].repeat(width, 1).astype(dtype))
        write_parquet(v2_files(root, episode)[0], action=actions, task_index=[0] * length)
        for camera in cameras:
            write_video(v2_files(root, episode, camera)[1], [numbered(n, *size) for n in numbers])
    return root


def lerobot_v3(root, lengths, frames=None, times=None):
    """All episodes in one parquet file and one video, numbered straight through."""
    write_info(root, "v3.0")
    ends = np.cumsum(lengths)
    total = sum(lengths)
    index = np.repeat(np.arange(len(lengths)), lengths)
    jittered = np.arange(total) / 10 + np.random.default_rng(0).normal(0, 0.02, total)
    actions = [[float(n)] for n in range(total)]
    write_parquet(root / "data/chunk-000/file-000.parquet", action=actions, episode_index=index, timestamp=jittered)
    write_parquet(
        root / "meta/episodes/chunk-000/file-000.parquet",
        episode_index=list(range(len(lengths))),
        videos__cam__from_timestamp=np.float32((ends - lengths) / 10),
        videos__cam__to_timestamp=np.float32(ends / 10),
    )
    write_video(root / "videos/cam/chunk-000/file-000.mp4", [numbered(n) for n in range(frames or total)], times=times)
    return root


@contextmanager
def browser_page(**options):
    """No page of it may raise an error, open a dialog, or ask for anything beyond this machine."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=chromium).new_context(**options)
        errors = []
        ours = ("data:", "file:", "http://127.0.0.1:", "http://localhost:")
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("dialog", lambda dialog: errors.append(dialog.message))
        context.on("request", lambda request: request.url.startswith(ours) or errors.append(request.url))
        yield context.new_page()
        assert not errors


def fits_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 844})
    return page.evaluate("document.documentElement.scrollWidth") <= 390


def diffs_in(text):
    """Each diff as the lines before it and after it."""
    pairs = []
    for block in re.findall(r"```diff\n(.*?)```", text, re.DOTALL):
        lines = block.splitlines(keepends=True)
        before = "".join(line[1:] for line in lines if line[0] != "+")
        after = "".join(line[1:] for line in lines if line[0] != "-")
        pairs.append((before, after))
    return pairs


def running_sums(path, mean, deviation):
    """Writes 60 episodes of random actions, and yields each one's group with the sum of its actions so far."""
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for episode in range(60):
            actions = rng.uniform(-1, 1, (24, 1))
            group = file.create_group(f"data/demo_{episode}")
            group["actions"] = actions
            yield group, rng.normal(mean, deviation) + np.concatenate([[0], actions[:-1, 0].cumsum()])
