"""Makes the archives beside it, with the releases' own code: python tests/released/make.py COMMIT

An archive holds a user's folder: two small datasets with their caches, and runs that were stopped at step 3 of 6.
Beside each run is what that release made of the whole of it, and what it predicted from the stopped weights.
"""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from helpers import IN_FLOAT32, ROOT, diffs_in, edited_copy, lerobot_v2, losses, numbered, run, summary, write_video

COMMON = "--max_steps 6 --batch_size 4 --grad_accum 2 --eval_batches 1 --log_every 1 --warmup_steps 2 --clip 0.5"
TOKENIZER = "--data world:push:6 arm --H 16 --W 16 --n_latents 4 --d_model 8 --depth 1"
WORLD = "--data world:push:6 arm --d_model 8 --blocks 1 --video_num_chunks 2"
JEPA = "--data world:tworoom:6 arm --height 16 --width 16 --eval_episodes 0 --d_model 8 --d_mlp 16 --encoder_width 8"
MOE = "--data world:physics:50 scenes --d_model 16 --d_expert 8 --depth 2 --horizon 2 --head_dim 8"
NARROW = "--config narrow.json"
# By release and run: the script and its flags. These are a user's commands, and are never edited to make a test pass.
COMMANDS = {
    "dcacb22": {
        "tokenizer": f"train_tokenizer.py {TOKENIZER} --mae_p_max 0.5 --dropout 0.1",
        "ctrlworld": f"train_ctrlworld.py {WORLD} --vae tokenizer/latest.pt",
        "jepa": f"train_jepa.py {JEPA} --d_projector 16 --history_size 2 --dropout 0.1",
        "moe": f"train_moe.py {MOE}",
    },
    "a66bb48": {
        "tokenizer": f"train_tokenizer.py {TOKENIZER}",
        "ctrlworld": f"train_ctrlworld.py {WORLD} --vae tokenizer/latest.pt --train_chunks 4 --outcome_width 8",
        "jepa": f"train_jepa.py {JEPA} --encoder points --d_predictor 8",
        "moe": f"train_moe.py {MOE}",
        "my_idea": f"my_idea.py {TOKENIZER}",
        "my_world": f"my_world.py {WORLD} --vae my_idea/latest.pt --train_chunks 4 --outcome_steps 0",
    },
    "dba4a2e": {
        "tokenizer": f"train_tokenizer.py {TOKENIZER}",
        "ctrlworld": f"train_ctrlworld.py {WORLD} --vae tokenizer/latest.pt --train_chunks 4 --state_dynamics {NARROW}",
        "jepa": f"train_jepa.py {JEPA} --d_projector 16",
        "moe": f"train_moe.py {MOE}",
        "my_world": f"my_world.py {WORLD} --vae tokenizer/latest.pt --train_chunks 4 --outcome_steps 0",
        "gym_policy": f"train_tokenizer.py {TOKENIZER} --data gym:dot_envs:Dot-v0:6 --gym_policy right.py:act",
        "gym_tapes": f"train_tokenizer.py {TOKENIZER} --data gym:dot_envs:Unseeded-v0:6",
    },
}
STOP_AT_STEP_3 = """
import os, signal
from support import ranks
seed = ranks.seed
def signalling(device, *key):
    if key[1:3] == (2, 0):
        os.kill(os.getpid(), signal.SIGTERM)
    seed(device, *key)
ranks.seed = signalling
"""
PREDICT = """
import os, sys
import torch
from train_ctrlworld import WorldModel
from train_jepa import JEPA
from train_tokenizer import Tokenizer

generator = torch.Generator().manual_seed(0)
pixels = torch.randint(256, (2, 2, 3, 16, 16), dtype=torch.uint8, generator=generator)
actions = torch.rand(2, 3, 4, 10, generator=generator)
tokenizer = Tokenizer.load("tokenizer/latest.pt")
info = {"pixels": pixels[:, :1, None], "goal": pixels[:, 1:, None]}
predictions = {
    "latents": tokenizer.encode(pixels),
    "frames": tokenizer.decode(tokenizer.encode(pixels)),
    "costs": JEPA.load("jepa/latest.pt").get_cost(info, actions),
}
for name in filter(os.path.exists, ("ctrlworld", "my_world")):
    world = WorldModel.load(f"{name}/latest.pt")
    world.reset(pixels, "push the block to the left")
    predictions[name] = world.step(actions.view(2, -1, 2)[:, :12])
torch.save(predictions, sys.argv[1])
"""
PROMPT = "--eval_only --resume moe/latest.pt --prompt scenes/3.jsonl --prompt_frames 4 --out prompt"
# What an agent does with three frames, and what a labelled and a shared model say of a step.
ACT = """
import json, sys
from pathlib import Path
import numpy as np
from support.policies import Question
from train_ctrlworld import WorldModel
{imports}

world = WorldModel.load("ctrlworld/latest.pt")
agent = AgentPolicy.load(Path("agent"), {arguments})
agent.reset(1)
frames = np.random.default_rng(0).integers(256, size=(3, 2, 3, 16, 16), dtype=np.uint8)
answers = [agent.act([Question(0, views, "push the block to the left", None)])[0] for views in frames]
results = {{"actions": [np.ravel(answer)[:2].tolist() for answer in answers]}}
for name in ["ctrlworld/latest.pt", "shared"] if Path("shared").exists() else []:
    world = WorldModel.load(name)
    world.reset(frames, "push the block to the left")
    results[name] = [world.step(np.ones((3, 6, 2))).float().mean((1, 2, 3, 4, 5)).tolist()]
    results[name] += [world.state[:, 0].tolist(), world.success.logit().tolist(), world.novelty.tolist()]
Path(sys.argv[1]).write_text(json.dumps(results))
"""
AGENT_ARGUMENTS = {"a66bb48": "world, next(iter(world.embodiments))", "dba4a2e": "world"}


def write_scenes(folder):
    folder.mkdir()
    material = {"mass": 2, "friction": 0.3, "elasticity": 0.8}
    objects = [{"type": "circle", "radius": 25, "material": material}]
    header = {"scenario_type": "glide", "gravity": {"x": 0, "y": 0}, "timestep": 0.02, "objects": objects}
    for speed in range(6):
        lines = [header]
        for frame in range(10):
            position = {"x": 200 + speed * frame, "y": 400}
            ball = {"position": position, "velocity": {"x": 50 * speed, "y": 0}, "angle": 0, "angular_velocity": 0}
            lines.append({"frame": frame, "objects": [ball]})
        (folder / f"{speed}.jsonl").write_text("\n".join(map(json.dumps, lines)))


def make(commit, home, code):
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", code], input=archive.stdout, check=True)
    lerobot_v2(home / "arm", length=40)
    write_scenes(home / "scenes")
    frames = [numbered(n) for n in range(1, 5)]
    write_video(home / "clips/a.mov", frames)
    write_video(home / "clips/b.mov", frames, mirrored=True)

    def theirs(script, *words, prelude="", **options):
        imports = f"import sys; sys.path.insert(0, {str(code)!r})\n{IN_FLOAT32}\n"
        place = home if (home / script).exists() else code
        return run(place / script, *words, prelude=imports + prelude, cwd=home, env={"OMP_NUM_THREADS": "1"}, **options)

    if commit == "dba4a2e":
        (home / "narrow.json").write_text('{"outcome_width": 8}')
        (home / "right.py").write_text("def act(frames, instruction): return [3, 0, 0]")
        shutil.copy(code / "tests/dot_envs.py", home)
        _, world, *_ = (code / "docs/hacking.md").read_text().split("\n## ")
        edited_copy(code / "train_ctrlworld.py", home / "my_world.py", *diffs_in(world))
    if commit == "a66bb48":  # the two copies of its hacking.md
        _, world, idea, *_ = (code / "docs/hacking.md").read_text().split("\n## ")
        edited_copy(code / "train_ctrlworld.py", home / "my_world.py", *diffs_in(world))
        edited_copy(code / "train_tokenizer.py", home / "my_idea.py", *diffs_in(idea))
    for name, command in COMMANDS[commit].items():
        words = [*command.split(), *COMMON.split()]
        theirs(*words, "--out", name, prelude=STOP_AT_STEP_3, status=143)
        theirs(*words, "--out", "whole")
        expected = {"losses": losses(home / "whole"), "scores": summary(home / "whole")["eval"]}
        (home / name / "whole.json").write_text(json.dumps(expected))
        shutil.rmtree(home / "whole")
        (home / name / "step_0000003.pt").unlink()

    saved = torch.load(home / "jepa/latest.pt")
    for name, tensor in saved["model"].items():
        if name.startswith("trm."):
            tensor.zero_()  # these runs never use it, and zeros take no room
    torch.save(saved, home / "jepa/latest.pt")
    (code / "predict.py").write_text(
        PREDICT.replace("from train_tokenizer", "from model") if commit == "dcacb22" else PREDICT
    )
    theirs("predict.py", "predictions.pt")
    theirs("train_moe.py", *PROMPT.split())
    shutil.copy(home / "prompt/eval/samples/3.jsonl", home / "continued.jsonl")
    theirs("data.py", "frames", "clips", "--H=32", "--W=32", "--frame_stride=1")
    fingerprint = "import data; print(data.open_source('clips').fingerprint)"
    (code / "fingerprint.py").write_text(fingerprint)
    (home / "fingerprint.txt").write_text(theirs("fingerprint.py").text.strip())
    if commit in AGENT_ARGUMENTS:
        words = ["--max_steps=40", "--width=8", "--episodes=1", "--out=agent"]
        theirs("tools/agent.py", "ctrlworld/latest.pt", *words, *["--reads=state"] * (commit == "dba4a2e"))
    if commit == "dba4a2e":
        theirs("tools/label.py", "ctrlworld", "--all_succeed")
        theirs("tools/share.py", "ctrlworld", "shared", "--starts=1")
        theirs("tools/collect.py", "right.py:act", "gym:dot_envs:Dot-v0", "collected", "--episodes=3", "--size=16")
    if commit in AGENT_ARGUMENTS:
        act = ACT.format(imports="from tools.agent import AgentPolicy", arguments=AGENT_ARGUMENTS[commit])
        (code / "act.py").write_text(act)
        theirs("act.py", "acts.json")
    for pattern in ("prompt", "cache/world-*", "__pycache__"):
        for folder in home.glob(pattern):
            shutil.rmtree(folder) if folder.is_dir() else folder.unlink()
    for file in [*home.rglob("*.mp4"), *home.rglob("*.log"), *home.glob("*/summary.json")]:
        if not file.is_relative_to(home / "arm"):
            file.unlink()
    with tarfile.open(Path(__file__).with_name(f"{commit}.tar.xz"), "w:xz") as file:
        file.add(home, ".")


if __name__ == "__main__":
    folders = [Path("/tmp", f"{name}-{sys.argv[1]}") for name in ("home", "code")]
    for folder in folders:
        folder.mkdir()
    try:
        make(sys.argv[1], *folders)
    finally:
        for folder in folders:
            shutil.rmtree(folder)
