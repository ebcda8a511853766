"""Where a run's numbers and pictures go: metrics.jsonl, samples/ and Weights & Biases."""

import netrc
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from support import logs, ranks, video
from support.errors import first_line
from support.files import to_json
from support.flags import Args
from support.logs import say


def has_wandb_credentials() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = os.environ.get("WANDB_BASE_URL", "api.wandb.ai").split("//")[-1].strip("/")
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False


def start_wandb(args: Args, folder: Path, run_id: str) -> Any:
    """In the mode that W&B's own settings choose, and offline if it cannot be reached."""
    import wandb

    def start(mode: str) -> Any:
        run = wandb.init(
            project=args.wandb_project,
            name=args.wandb_run_name,
            entity=args.wandb_entity,
            id=run_id,
            resume="allow",
            dir=folder,
            config=vars(args),
            mode=mode,
            settings=wandb.Settings(init_timeout=int(os.environ.get("WANDB_INIT_TIMEOUT") or 60), console="off"),
        )
        run.define_metric("*", step_metric="step")  # W&B's own step cannot go back, and a resumed run may
        return run

    mode = wandb.setup().settings.mode  # from WANDB_MODE, `wandb offline` or `wandb disabled`
    if mode not in ("online", "shared"):
        return start(mode)
    if not has_wandb_credentials():
        return start("offline")
    try:
        return start(mode)
    except Exception as error:
        say(f"WARNING: W&B is offline, for `wandb sync` to upload later: {first_line(error)}")
        wandb.teardown()
        return start("offline")


def wandb_media(file: Path) -> Any:
    import wandb

    return wandb.Video(str(file), format="mp4") if file.suffix == ".mp4" else wandb.Image(str(file))


class Logger:
    """Only the first rank writes. A sample or W&B that fails is reported, and training goes on."""

    def __init__(self, args: Args, folder: Path, run_id: str) -> None:
        self.args = args
        self.folder = folder
        self.wandb: Any = None
        if args.wandb_project and ranks.rank() == 0:
            try:
                self.wandb = start_wandb(args, folder, run_id)
            except Exception as error:
                self.turn_wandb_off(error)

    def turn_wandb_off(self, error: Exception) -> None:
        self.wandb = None
        say(f"WARNING: W&B failed, and training goes on without it: {first_line(error)}")

    def to_wandb(self, send: Callable[[Any], Any]) -> None:
        if self.wandb is not None:
            try:
                send(self.wandb)
            except Exception as error:
                self.turn_wandb_off(error)

    def row(self, step: int, values: dict[str, Any]) -> None:
        if ranks.rank() == 0:
            row = {"step": step, **values}
            logs.append(self.folder / "metrics.jsonl", to_json(row))
            self.to_wandb(lambda run: run.log(row))

    def scores(self, step: int, scores: dict[str, float], is_last: bool) -> None:
        self.row(step, {f"eval/{name}": value for name, value in scores.items()})
        if not is_last:  # the last ones are printed as a table
            headlines = [f"{name} {value:.4g}" for name, value in scores.items() if "/" not in name]
            say(f"step {step}: {', '.join(headlines)}")

    def sample(
        self, step: int, name: str, make: Callable[[], np.ndarray], fps: float = 0, keep_old: bool = True
    ) -> None:
        """Write the picture that `make` returns, or with `fps` the video. Old ones go only if W&B has them."""
        if ranks.rank() > 0:
            return
        file = self.folder / "samples" / f"{name}_{step:07d}.{'mp4' if fps else 'png'}"
        try:
            if fps:
                video.write_mp4(file, make(), fps)
            else:
                video.write_png(file, make())
            self.to_wandb(lambda run: run.log({name: wandb_media(file), "step": step}))
            if self.wandb is not None and not keep_old:
                for old in set(file.parent.glob(f"{name}_*{file.suffix}")) - {file}:
                    old.unlink()
        except Exception as error:
            say(f"WARNING: the sample {file.name} failed: {type(error).__name__}: {first_line(error)}")

    def checkpoint(self, file: Path | None) -> None:
        if file and self.args.wandb_artifacts:
            self.to_wandb(lambda run: run.log_artifact(str(file), name=f"checkpoint-{run.id}", type="model"))

    def close(self) -> None:
        self.to_wandb(lambda run: run.finish())
