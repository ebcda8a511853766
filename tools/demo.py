"""Make the demo model, which `play` opens before anything is trained, and the README's picture, from a default run.

bash run.sh ctrlworld && python -m tools.demo
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from support import checkpoints, flags, video
from support.checkpoints import Checkpoint
from support.errors import require, run_main
from support.files import ROOT, atomic
from tools.starts import DEMO, Start, find_checkpoint, open_run
from train_ctrlworld import WorldModel

PICTURE = ROOT / "docs/rollout.gif"
NO_PLACES = {"out": "out", "cache": "cache", "vae": None, "config": None, "init": None, "lpips_weights": None}


def portable(saved: Checkpoint) -> Checkpoint:
    """The weights and flags alone, with no path of this machine. With no script, it loads with the stock code."""
    is_stock = saved.script is not None and saved.script.name == f"train_{saved.kind}.py"
    require(is_stock, f"the demo model needs the stock trainers, and this {saved.kind} model is from a copy")
    args = {name: NO_PLACES.get(name, value) for name, value in saved.args.items()}
    identity = {name: value for name, value in saved.identity.items() if name != "episodes"}
    return Checkpoint(saved.kind, saved.step, saved.model, args, identity=identity)


def compact(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Matrices in float16, and of the hashed words only the few that were seen."""
    halved = {name: tensor.half() if tensor.ndim == 2 else tensor for name, tensor in weights.items()}
    return {name: tensor.to_sparse(1) if name == "text_embed.weight" else tensor for name, tensor in halved.items()}


def slim(saved: Checkpoint) -> dict[str, Any]:
    """The averaged weights, made compact. The codec stays exact, since its weights identify it."""
    require(all(name.startswith("world:") for name in saved.args["data"]), "the demo model needs a built-in world")
    codec = saved.extra["codec"]
    require("tokenizer" in codec, "the demo model needs our tokenizer as its codec")
    tokenizer = portable(Checkpoint.from_dict(codec["tokenizer"]))
    weights = saved.extra.get("ema") or saved.model
    demo = portable(saved)
    demo.model = compact(weights)
    demo.extra = {name: value for name, value in saved.extra.items() if name != "ema"}
    if "outcomes" in saved.extra:
        demo.extra["outcomes"] = compact(saved.extra["outcomes"])
    demo.extra["codec"] = codec | {"tokenizer": tokenizer.to_dict()}
    return demo.to_dict()


def replayed(model: WorldModel, start: Start) -> np.ndarray:
    """A whole episode from its first frame alone, (T, 2, V, H, W, 3): the truth, and the prediction."""
    start.reset(model, start.instruction)
    predicted = torch.cat([torch.tensor(start.frames(0))[None], model.step(start.actions()[None])[0]])
    truth = torch.tensor(np.stack([start.frames(row) for row in range(len(predicted))]))
    return video.to_uint8(torch.stack([truth, predicted], 1))


def write_picture(path: Path, model: WorldModel, starts: list[Start]) -> None:
    """Episodes side by side, in real time, with white lines between the views."""
    tiles = np.concatenate([replayed(model, start) for start in starts], 2)
    tiles = np.pad(tiles, [(0, 0), (0, 0), (0, 0), (1, 1), (1, 1), (0, 0)], constant_values=255)
    frames = video.grid(tiles).repeat(2, 1).repeat(2, 2)
    palette = Image.fromarray(np.concatenate(frames)).quantize(40, Image.Quantize.MAXCOVERAGE, kmeans=4)
    first, *rest = (Image.fromarray(frame).quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    cache = starts[0].window.cache
    milliseconds = 1000 * cache.stride / cache.source.fps
    with atomic(path) as temporary:
        first.save(temporary, "gif", save_all=True, append_images=rest, duration=milliseconds, loop=0)


def main() -> None:
    parser = flags.ArgumentParser(__doc__)
    parser.add_argument("run", nargs="?", help="a run's folder or a checkpoint; by default $OUTPUT_DIR/ctrlworld")
    parser.add_argument("--model", type=flags.path, default=str(DEMO), help="where the demo model goes")
    parser.add_argument("--picture", type=flags.path, default=str(PICTURE), help="where the GIF goes")
    args = parser.parse_args()
    checkpoints.write(Path(args.model), slim(checkpoints.load(find_checkpoint(args.run), "ctrlworld")))
    _, model, starts = open_run(args.model, "cpu")
    write_picture(Path(args.picture), model, starts[:3])  # the first, and not the best
    for path in (args.model, args.picture):
        print(f"{path}: {Path(path).stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    run_main(main)
