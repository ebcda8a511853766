"""The command line for a short run of a trainer at its real sizes: --smoke, with what that shrinks put back."""

import importlib
from dataclasses import dataclass
from pathlib import Path

import train_tokenizer
from support import checkpoints, metrics, ranks
from support.checkpoints import Checkpoint, Script
from support.flags import Args


@dataclass
class Plan:
    stage: str
    args: Args  # of the real run
    flags: list[str]
    folder: Path
    notes: list[str]

    def words(self, name: str, *more: str) -> list[str]:
        return [*self.flags, f"--out={self.folder / name}", *more]

    def units_a_step(self, batch_size: int) -> int:
        """The frames, windows or tokens in which the trainer counts its speed."""
        return batch_size * self.args.grad_accum * getattr(self.args, "seq_len", 1)


def untrained_codec(args: Args, file: Path) -> Path:
    """The preset's tokenizer. Where that would take minutes to encode an episode, a thin one with the same latents."""
    words = [f"--preset={args.preset}", f"--out={file.parent}"]
    if ranks.is_laptop(args.device) and args.preset != "tiny":
        words += ["--d_model=16", "--depth=1"]
    own = train_tokenizer.parse_args(words)
    script = Script(own.trainer.name, own.trainer.read_text(encoding="utf-8"))
    weights = train_tokenizer.Tokenizer(own).state_dict()
    checkpoints.write(file, Checkpoint("tokenizer", 0, weights, vars(own), script=script).to_dict())
    return file


def plan_for(stage: str, words: list[str], parent: Path) -> Plan:
    trainer = importlib.import_module(f"train_{stage}")
    folder = parent / stage
    folder.mkdir()
    words = [f"--cache={parent / 'cache'}", *words, f"--out={folder}"]
    args = trainer.parse_args(words)
    if stage == "ctrlworld" and not (args.vae or args.stored_latents):
        words.append(f"--vae={untrained_codec(args, folder / 'codec.pt')}")
        args = trainer.parse_args(words)

    flags = [*words, "--smoke", f"--batch_size={args.batch_size}", "--warmup_steps=0", f"--lr={args.lr / 10}"]
    notes = []
    if "seq_len" in args:
        flags.append(f"--seq_len={args.seq_len}")
    if "unroll" in args:
        flags.append("--unroll_after=0")
    if getattr(args, "lpips_weight", 0):  # each trial would wait for a download that fails
        lpips = metrics.find_lpips(args.lpips_net, args.lpips_weights, min(args.height, args.width), download=True)
        if isinstance(lpips, str):
            flags.append("--lpips_weight=0")
            notes.append(f"without LPIPS. {lpips}")
    return Plan(stage, args, flags, folder, notes)
