"""Make the demo model, which `play` opens before anything is trained, or a picture such as the README's.

bash run.sh ctrlworld && python -m tools.demo
python -m tools.demo RUN --picture docs/rollout.webp
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from parts.ctrlworld import Simulator
from parts.trials.starts import Start, find_checkpoint, open_run
from support import checkpoints, flags, video
from support.checkpoints import DEMO, Checkpoint
from support.errors import require, run_main
from support.storage import scripts
from support.storage.files import atomic
from tools.share import portable


def compact(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Matrices in float16, and of the hashed words only the few that were seen."""
    halved = {name: tensor.half() if tensor.ndim == 2 else tensor for name, tensor in weights.items()}
    return {name: tensor.to_sparse(1) if name == "text_embed.weight" else tensor for name, tensor in halved.items()}


def slim(saved: Checkpoint) -> dict[str, Any]:
    """Made compact, with no reference frames, and no script, so that it loads with the stock code.

    The codec stays exact, since its weights identify it.
    """
    require(all(name.startswith("world:") for name in saved.args["data"]), "the demo model needs a built-in world")
    require("tokenizer" in saved.extra["codec"], "the demo model needs our tokenizer as its codec")
    demo = portable(saved)
    tokenizer = Checkpoint.from_dict(demo.extra["codec"]["tokenizer"])
    for each in (demo, tokenizer):
        require(not scripts.is_users(each), f"the demo model needs the stock trainers, and its {each.kind} is a copy's")
        each.script = None
    demo.extra["codec"]["tokenizer"] = tokenizer.to_dict()
    demo.model = compact(demo.model)
    if "outcomes" in saved.extra:
        demo.extra["outcomes"] = compact(saved.extra["outcomes"])
    if "drawing" in saved.extra:
        demo.extra["drawing"] = saved.extra["drawing"] | {"kept": None}
    return demo.to_dict()


def replayed(model: Simulator, start: Start) -> np.ndarray:
    """A whole episode from its first frame alone, (T, 2, V, H, W, 3): the truth, and the prediction."""
    start.reset(model, start.instruction)
    predicted = torch.cat([torch.tensor(start.frames(0))[None], model.step(start.actions()[None])[0]])
    truth = torch.tensor(np.stack([start.frames(row) for row in range(len(predicted))]))
    return video.to_uint8(torch.stack([truth, predicted], 1))


def write_picture(path: Path, model: Simulator, starts: list[Start]) -> None:
    """An animation in real time, with a row for each episode: the truth beside the prediction."""
    episodes = [replayed(model, start) for start in starts]
    length = min(map(len, episodes))
    tiles = np.stack([np.concatenate([episode[:length, 0], episode[:length, 1]], 1) for episode in episodes], 1)
    frames = video.labelled(video.grid(tiles), [["truth", "predicted from first frame, state, actions"]])
    first, *rest = map(Image.fromarray, frames)
    cache = starts[0].window.cache
    options = {"save_all": True, "append_images": rest, "duration": 1000 * cache.stride / cache.source.fps, "loop": 0}
    with atomic(path) as temporary:
        first.save(temporary, path.suffix[1:], quality=65, **options)


def main() -> None:
    parser = flags.ArgumentParser(__doc__)
    parser.add_argument("run", nargs="?", help="a run's folder or a checkpoint; by default $OUTPUT_DIR/ctrlworld")
    parser.add_argument("--model", type=flags.path, help="where the demo model goes; by default tools/demo.pt")
    parser.add_argument("--picture", type=flags.path, help="a .webp or .gif file. Given alone, no model is made")
    parser.add_argument("--size", type=flags.integer(), default=0, help="height of the predicted frames")
    args = parser.parse_args()
    if args.model or not args.picture:
        checkpoints.write(Path(args.model or DEMO), slim(checkpoints.load(find_checkpoint(args.run), "ctrlworld")))
    if args.picture:
        require(args.picture.endswith((".webp", ".gif")), "--picture takes a .webp or .gif file")
        _, model, starts = open_run(args.run, "cpu", size=args.size)
        write_picture(Path(args.picture), model, starts[:2])  # the first, and not the best
    print(f"wrote {' and '.join(filter(None, [args.model, args.picture])) or DEMO}")


if __name__ == "__main__":
    run_main(main)
