"""An agent that `run.sh agent` has trained: its networks, its file, and its actor as a policy."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import data
from model import Linear, SwiGLUStack, zeroed
from parts.ctrlworld import Simulator, action_shape
from parts.ctrlworld.trained import Robot, Trained
from parts.robots.embodiments import usual_actions
from parts.trials.starts import find_checkpoint
from support import checkpoints
from support.errors import require
from support.frozen import text
from support.legacy import upgrade
from support.policies import Policy, Question
from support.storage.files import load_pt, to_json

FORMAT = 3


class Network(nn.Module):
    """From what is seen and the instruction, `outputs` numbers."""

    def __init__(self, inputs: int, text_width: int, width: int, outputs: int) -> None:
        super().__init__()
        self.latent_embed = Linear(inputs, width)
        words = nn.EmbeddingBag(text.BUCKETS, width, mode="sum", padding_idx=0)
        self.text_embed = Linear(text_width, width) if text_width else words
        nn.init.zeros_(self.text_embed.weight)
        self.blocks = SwiGLUStack(width, 3)
        self.head = zeroed(Linear(width, outputs))

    def forward(self, seen: Tensor, instruction: Tensor) -> Tensor:
        """`seen` is (..., B, inputs), and `instruction` is `text_embed` of each episode's text, (B, width)."""
        return self.head(self.blocks(self.latent_embed(seen) + instruction))


def features(recent: Tensor, acted: Tensor, change_scale: float) -> Tensor:
    """The current latents, each step's change over `change_scale`, and with three frames the last scaled action.

    `recent` is the last frames' latents (B, T, ...). A force shows in them a frame late, so `acted` (B, A) tells it.
    """
    parts = [recent[:, -1].flatten(1), recent.diff(dim=1).flatten(1) / change_scale]
    if recent.shape[1] > 2:
        parts.append(acted)
    return torch.cat(parts, 1)


class AgentPolicy(Policy):
    """The actor, which sees frames through the model's codec. It holds one action for each frame."""

    def __init__(self, saved: dict[str, Any], trained: Trained) -> None:
        self.robot = Robot(trained, saved["embodiment"])
        self.saved = saved
        self.actor = Network(*saved["sizes"]).to(trained.device)
        checkpoints.load_weights(self.actor, saved["actor"], "the agent")

    @classmethod
    def load(cls, path: Path, trained: Trained | None = None, run: str | None = None) -> "AgentPolicy":
        """It sees through the `trained` model, or that of `run`, or else the one that it was trained in."""
        saved = read_agent(path)
        if not (trained or run):
            around = (path if path.is_dir() else path.parent).absolute().parent  # its run, if both have moved
            run = saved["args"]["run"] if Path(saved["args"]["run"] or "").is_file() else str(around)
        trained = trained or Simulator.load(find_checkpoint(run)).trained
        require_fit(saved, trained, path)
        return (StatePolicy if saved.get("reads_state") else cls)(saved, trained)

    def reset(self, count: int) -> None:
        self.batch: data.Batch = {}
        self.recent: Tensor | None = None

    def taken(self, questions: list[Question]) -> Tensor:
        """The scaled actions since its last answers, which someone who explores may have replaced."""
        taken = [own if each.taken is None else each.taken for each, own in zip(questions, self.answers)]
        return self.robot.scaled(np.array(taken))

    def look(self, questions: list[Question]) -> Tensor:
        """The actor's inputs. Of a question it reads no state. An episode begins at rest."""
        robot = self.robot
        frame = robot.standardised(robot.encode(np.stack([question.frames for question in questions])))
        if self.recent is None:
            self.recent = frame.repeat_interleave(self.saved["frames"], 1)
            acted = frame.new_zeros(len(frame), action_shape(robot.trained.args, robot.trained.shape)[1])
        else:
            self.recent = torch.cat([self.recent[:, 1:], frame], 1)
            acted = self.taken(questions)[:, -1, 0]
        return features(self.recent, acted, self.saved["change_scale"])

    @torch.no_grad()
    def act(self, questions: list[Question]) -> list[Any]:
        embodiment = self.robot.embodiment
        self.batch = self.batch or self.robot.conditions([question.instruction for question in questions])
        outputs = self.actor(self.look(questions), self.actor.text_embed(self.batch["text"])).cpu().numpy()
        if "choices" in embodiment:
            actions = np.array(embodiment["choices"], np.float32)[outputs.argmax(1)]
        else:
            low, high = usual_actions(embodiment)
            actions = low + (np.tanh(outputs) + 1) / 2 * (high - low)
        self.answers: list[Any] = list(actions[:, None].repeat(self.robot.actions_per_latent, 1))
        return self.answers


class StatePolicy(AgentPolicy):
    """A stored agent of format 2 whose actor reads the state, which the model estimates from frames and actions."""

    def look(self, questions: list[Question]) -> Tensor:
        robot = self.robot
        frame = robot.standardised(robot.encode(np.stack([question.frames for question in questions])))
        if self.recent is None:
            unknown = robot.scaled_state(None, len(frame))[:, None]
            self.episodes = robot.start(frame, unknown, [question.instruction for question in questions], None)
        else:
            self.episodes = robot.observe(self.episodes, frame, self.taken(questions))
        self.recent = frame
        return self.episodes["state"]


def read_agent(path: Path) -> dict[str, Any]:
    saved = load_pt(path / "agent.pt" if path.is_dir() else path, verify=True)
    require(isinstance(saved, dict) and saved.get("kind") == "agent", f"{path} is not from `run.sh agent`")
    require(saved["format"] <= FORMAT, f"{path} is from a later flatworld")
    return upgrade.agent(saved)


def require_fit(saved: dict[str, Any], trained: Trained, path: Path) -> None:
    name = saved["embodiment"]
    fits = name in trained.embodiments and saved["sees"] == view_of(
        Robot(trained, name), saved.get("reads_state", False)
    )
    require(fits, f"{path} was trained in a model with another codec, robot or statistics")


def view_of(robot: Robot, reads_state: bool = False) -> str:
    """What gives an agent's inputs and outputs their meaning."""
    own: Any = robot.embodiment
    low, high = own.get("usual", [own["low"], own["high"]])
    inputs = own.get("state") if reads_state else robot.trained.latent_identity
    return to_json([inputs, robot.name, low, high, own.get("choices")])
