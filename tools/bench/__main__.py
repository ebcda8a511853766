"""Us beside what users would pick instead: in alternation, on one device, with the same shapes, precision and threads.

bash run.sh bench [KEY ...] [--json PATH]

It reads DATA_ROOT, else world:push. A ratio above 1 means that we are ahead. docs/speed.md describes each key.
"""

import json
import os
import site
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from support import flags, hardware, ranks
from support.errors import InputError, require, run_main
from support.files import make_folder, read_json, to_json, write_text
from support.logs import read_metrics
from support.nodes import ROOT, Node

KEYS = "tokenizer_step tokenizer_quality moe_step muon_step fused_ce_memory windows plan rollout"
PEERS = {
    "tokenizer_step": ["dreamer4"],
    "moe_step": ["transformers"],
    "windows": ["lerobot"],
    "plan": ["stable-worldmodel", "opencv-python-headless", "imageio"],
}


def call(*words: Any) -> None:
    done = subprocess.run(list(map(str, words)), env=Node.environment(), capture_output=True, text=True)
    require(not done.returncode, f"{' '.join(map(str, words[:4]))} failed:\n{(done.stdout + done.stderr)[-2000:]}")


def peer_python(key: str, root: str) -> str:
    """A peer's own environment. It sees our packages behind its own, so both sides run one torch where they can."""
    if key not in PEERS:
        return sys.executable
    folder = Path(root, PEERS[key][0])
    python = folder / "bin/python"
    if not (folder / "installed").exists():
        print(f"installing {PEERS[key][0]} into {folder}", flush=True)
        call(sys.executable, "-m", "venv", folder)
        if key != "windows":  # lerobot pins an older torch
            write_text(next(folder.glob("lib/*/site-packages")) / "ours.pth", "\n".join(site.getsitepackages()))
        call(python, "-m", "pip", "install", *PEERS[key])
        (folder / "installed").touch()
    return str(python)


class Side:
    """A process that sets one side of a case up, and then measures it whenever it is asked."""

    def __init__(self, python: str, module: str, key: str, settings: dict[str, Any]) -> None:
        command = [python, "-P", "-m", f"tools.bench.{module}", key, json.dumps(settings)]
        self.errors, self.name = tempfile.TemporaryFile("w+"), f"{key} ({module})"  # noqa: SIM115
        options: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.errors}
        self.process = subprocess.Popen(command, env=Node.environment(), text=True, **options)
        self.facts = self.read()

    def read(self) -> Any:
        assert self.process.stdout
        for line in self.process.stdout:
            if line.startswith("result "):
                return json.loads(line[7:])
        self.errors.seek(0)
        raise InputError(f"{self.name} failed:\n{self.errors.read()[-2000:]}")

    def measure(self) -> float:
        print(file=self.process.stdin, flush=True)
        return self.read()


def spread(ratios: list[float]) -> dict[str, Any]:
    return {"ratio": statistics.median(ratios), "low": min(ratios), "high": max(ratios)}


def alternate(key: str, args: flags.Args, **more: Any) -> dict[str, Any]:
    ours = Side(sys.executable, "ours", key, vars(args) | more)
    peer = Side(peer_python(key, args.peers), "peers", key, vars(args) | more | ours.facts)
    rates = [(ours.measure(), peer.measure()) for _ in range(args.rounds)]
    for side in (ours, peer):
        side.process.communicate()
    result = spread([a / b for a, b in rates])
    result |= {name: statistics.median(column) for name, column in zip(("ours", "peer"), zip(*rates))}
    result["peer_version"] = peer.facts["version"]
    if "megabytes" in peer.facts:  # here the ratio is of memory, and the speed stands beside it
        ratios = [b / a for a, b in zip(ours.facts["megabytes"], peer.facts["megabytes"])]
        result |= spread(ratios) | {
            "speed_ratio": result["ratio"],
            "megabytes": [s.facts["megabytes"][0] for s in (ours, peer)],
        }
    return result


def train(stage: str, out: Path, args: flags.Args, *words: Any, data: bool = True) -> dict[str, Any]:
    """A run that is done already returns at once."""
    common = ["--out", out, "--cache", args.cache, "--device", args.device, *["--data", args.data] * data]
    call(sys.executable, ROOT / f"train_{stage}.py", *common, "--preset", args.preset, *words)
    return read_json(out / ("eval" if "--eval_only" in words else "") / "summary.json")


def trained(stage: str, args: flags.Args) -> str:
    """The checkpoint of a default run: the one in $OUTPUT_DIR, else one that is trained now."""
    for folder in (Path(os.environ.get("OUTPUT_DIR", "out"), stage), Path(args.out, stage)):
        if (folder / "summary.json").exists():
            return str(folder / "best.pt")
    print(f"training {stage} in {folder}", flush=True)
    train(stage, folder, args, *(["--vae", trained("tokenizer", args)] if stage == "ctrlworld" else []))
    return str(folder / "best.pt")


def tokenizer_quality(args: flags.Args) -> dict[str, Any]:
    """The published recipe gets the best of four rates, by a short trial, and then --peer_minutes of training."""
    recipe = "--arch mmbench2 --optimizer adamw --min_lr_ratio 1 --warmup_steps 0 --mae_p_max 0.9 --unmasked_weight 0"
    recipe += " --latent_noise 0 --dropout 0.05 --lpips_weight 0 --save_every 0"
    root, trials = Path(args.out, "tokenizer_quality"), {}
    for rate in (1e-4, 3e-4, 1e-3, 3e-3):
        trials[rate] = train(
            "tokenizer", root / f"peer-{rate}", args, *recipe.split(), "--lr", rate, "--max_steps", args.trial_steps
        )
    rate = max(trials, key=lambda rate: trials[rate]["eval"]["psnr"])
    steps = round(60 * args.peer_minutes * trials[rate]["step"] / trials[rate]["train_seconds"])
    folder = root / f"peer-{rate}"  # its rate is constant, so the trial is the start of the long run
    peer = train(
        "tokenizer", folder, args, *recipe.split(), "--lr", rate, "--max_steps", steps, "--eval_every", steps // 5 + 1
    )
    target, seconds = max(row.get("eval/psnr", 0) for row in read_metrics(folder / "metrics.jsonl")), []
    for seed in range(3):
        for length in (25, 50, 100, 200, 400, 800, 1600, 3200, 6400):  # whole runs, each with its own schedule
            ours = train(
                "tokenizer",
                root / f"ours-{seed}-{length}",
                args,
                "--seed",
                seed,
                "--max_steps",
                length,
                "--lpips_weight",
                0,
            )
            if ours["eval"]["psnr"] >= target:
                break
        require(ours["eval"]["psnr"] >= target, f"our tokenizer did not reach the peer's {target:.1f} dB")
        seconds.append(max(ours["train_seconds"], 0.1))
    result = spread([peer["train_seconds"] / own for own in seconds])
    return result | {"ours": statistics.median(seconds), "peer": peer["train_seconds"], "psnr": target, "peer_lr": rate}


def rollout(args: flags.Args) -> dict[str, Any]:
    checkpoint, slow = trained("ctrlworld", args), {"sample_steps": 50, "sigma_max": 700.0, "sigma_min": 0.002}
    result = alternate("rollout", args, checkpoint=checkpoint, slow=slow)
    for side, settings in (("ours", {}), ("peer", slow)):
        words = [f"--{name}={value}" for name, value in settings.items()] + ["--eval_only", "--resume", checkpoint]
        words += [
            "--no_sample_video",
            "--eval_batches=4",
            *[f"--lpips_weights={args.lpips_weights}"] * bool(args.lpips_weights),
        ]
        scores = train("ctrlworld", Path(args.out, f"rollout-{side}"), args, *words, data=False)["eval"]
        result[f"{side}_quality"] = {name: scores.get(name) for name in ("psnr", "lpips")}
    return result


def main() -> None:
    parser, cache = flags.Parser(__doc__, "run.sh bench"), os.environ.get("CACHE_DIR") or "cache"
    parser.add_argument("keys", nargs="*", help=f"by default all: {KEYS}")
    parser.flag("json", None, "save the results here", type=flags.path)
    parser.flag("data", flags.source(os.environ.get("DATA_ROOT") or "world:push"), "the dataset", type=flags.source)
    parser.flag("device", "auto", "for both sides")
    parser.flag(
        "preset",
        os.environ.get("PRESET"),
        "shapes; by default tiny on CPU and MPS, else small",
        choices=flags.Preset._fields,
    )
    parser.flag("rounds", 7, "alternations", low=1)
    parser.flag("seconds", 1.5, "of work in each measurement")
    parser.flag("peer_minutes", 10.0, "of training for tokenizer_quality's peer", low=0.01)
    parser.flag("trial_steps", 300, "of training at each of its four rates", low=1)
    parser.flag("lpips_weights", os.environ.get("LPIPS_WEIGHTS"), "AlexNet's weights, for rollout", type=flags.path)
    parser.flag("cache", flags.path(cache), "decoded data", type=flags.path)
    parser.flag("peers", flags.path(f"{cache}/peers"), "the peers' environments", type=flags.path)
    parser.flag(
        "out", flags.path(os.environ.get("OUTPUT_DIR", "out") + "/bench"), "runs that it trains", type=flags.path
    )
    args = parser.parse()
    for key in args.keys:
        require(key in KEYS.split(), f"{key} is not a benchmark: they are {KEYS}")
    require(not args.json or Path(args.json).parent.is_dir(), f"--json {args.json}: its folder does not exist")
    device = ranks.pick_device(args.device)
    laptop = device.type in ("cpu", "mps")
    args.device, args.preset = str(device), args.preset or ("tiny" if laptop else "small")
    args.precision = "bf16" if not laptop and ranks.has_bf16(device) else "fp32"
    make_folder(Path(args.out), "--out")
    environment, results = hardware.environment(device), {}
    print(f"{args.preset}, {args.precision}, {environment['hardware']}, {environment['versions']}", flush=True)
    for key in args.keys or KEYS.split():
        if key in ("tokenizer_quality", "rollout"):
            result = tokenizer_quality(args) if key == "tokenizer_quality" else rollout(args)
        else:
            result = alternate(key, args, **({"checkpoint": trained("jepa", args)} if key == "plan" else {}))
        results[key] = result
        rest = {name: float(f"{v:.4g}") if isinstance(v, float) else v for name, v in list(result.items())[3:]}
        print(f"{key:<18}{result['ratio']:7.2f}× ({result['low']:.2f} to {result['high']:.2f})  {rest}", flush=True)
        if args.json:
            write_text(Path(args.json), to_json(results, indent=2))


if __name__ == "__main__":
    run_main(main)
