"""The body of `WorldModel`: a trained model as a batch of simulators, in pixels and raw action units."""

import copy
import math
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor

import data
from parts.ctrlworld import novelty, rest, success
from parts.ctrlworld.conditioning import Shape, action_shape, scale_actions, scale_state
from parts.ctrlworld.drawing import Drawer, size_for
from parts.ctrlworld.outcomes import EVENTS, Outcomes
from parts.ctrlworld.rollouts import decode_views, imagine
from sources import discrete
from sources.embodiments import Embodiment, state_width, turning
from sources.frames import fit_all
from support import checkpoints, codecs, ranks, scripts, text
from support.checkpoints import Checkpoint
from support.errors import require
from support.files import digest


class Simulator:
    """A subclass gives it a trainer's network and sampler."""

    kind: str
    make_denoiser: Callable[..., Any]
    sample_chunk: Callable[..., Tensor]

    def __init__(
        self, saved: Checkpoint, device: torch.device, vae: str | None, text_encoder: str | None, size: int = 0
    ) -> None:
        self.args = Namespace(**saved.args)
        self.device = device
        self.embodiments: dict[str, Embodiment] = saved.extra["embodiments"]
        self._shape: Shape = saved.extra["shape"]
        self.codec = codecs.codec_from(saved.extra["codec"], device, vae, came_in=saved.path)
        require(self.codec.decodes, "this model was trained on a dataset's own latents, so it has no pixels")
        drawing = saved.extra.get("drawing", {"size": self.codec.size, "camera": None, "kept": None})
        self.size: tuple[int, int] = size_for(size, drawing["camera"], self.codec) if size else tuple(drawing["size"])
        self._drawer = Drawer(self.args, self.codec, drawing["kept"], self.size, drawing.get("damping", 0.0))
        scores = saved.progress.eval
        self.loses_to_copying = scores.get("undamped/psnr", scores.get("psnr", 0)) < scores.get("psnr_copy", 0) - 0.5
        self.chosen_on_held_out = ["best.pt"] if saved.path and saved.path.name == "best.pt" else []
        if "outcomes_chosen_on_held_out" in scores:
            self.chosen_on_held_out.append("whether outcomes are read from the frames")
        self.history = self.args.num_history * self.args.history_gap + 1  # frames that it looks at
        self.had_lpips = self.codec.had_lpips
        self._model = self.make_denoiser(self.args, self._shape).to(device).eval()
        checkpoints.load_weights(self._model, saved.extra.get("ema") or saved.model, "the checkpoint")
        self.latent_identity = digest([self.codec.identity, self._model.mean.tolist(), self._model.std.tolist()])
        self._outcomes = None
        if "outcomes" in saved.extra:
            self._outcomes = Outcomes(self.args, self._shape).to(device).eval().requires_grad_(False)
            checkpoints.load_weights(self._outcomes, saved.extra["outcomes"], "the checkpoint")
        grounds = saved.extra.get("grounds", {})
        self._grounds = {name: novelty.Ground.restored(stored, device) for name, stored in grounds.items()}
        self._success, self._labelled = success.load(saved, self.args, self._shape, self.latent_identity, device)
        self.has_labels = self._success is not None  # from `run.sh label`
        self._text = None
        if self._shape["text_width"]:
            before = saved.identity["text encoder"]
            self._text = text.TextEncoder(text_encoder or self.args.text_encoder, device, before)
            require(before == self._text.identity, f"the text encoder was {before}, now {self._text.identity}")
        self._choose(None)
        self._batch: data.Batch = {}

    @classmethod
    def load(
        cls,
        path: str | Path,
        device: str | torch.device = "cpu",
        vae: str | None = None,
        text_encoder: str | None = None,
        script: scripts.Choice = None,
        size: int = 0,
    ) -> Self:
        """A copy's checkpoint gets the copy's code. `vae`, `text_encoder` and `script` say where those have moved.

        `size` is the height at which it draws, up to the camera's own.
        """
        saved = checkpoints.load(path, cls.kind)
        with scripts.preferring(script):
            return scripts.class_for(cls, saved)(saved, ranks.pick_device(str(device)), vae, text_encoder, size)

    def _choose(self, name: str | None) -> None:
        name = name or next(iter(self.embodiments))
        require(name in self.embodiments, f"{name} is not one of this model's embodiments: {list(self.embodiments)}")
        self._name = name
        self._embodiment = self.embodiments[name]
        self.cameras = self._embodiment["cameras"]
        self.action_dim = len(self._embodiment["low"])
        self.action_choices = self._embodiment.get("choices")  # None, unless the actions are discrete
        self.actions_per_latent = self._embodiment["action_count"]
        self.state_dim = state_width(self._embodiment) if self._outcomes else 0
        self.predicts = [name for name in ("state", "reward", *EVENTS) if self._outcomes and name in self._embodiment]
        if name in self._labelled and "success" not in self.predicts:
            self.predicts.append("success")
        self.failures = self._labelled.get(name, self._embodiment.get("failures"))  # among its training episodes
        self.worst_reward = self._embodiment.get("worst_reward", 0.0)  # of a frame
        if "end" in self.predicts:  # after which nothing is earned
            self.worst_reward = min(self.worst_reward, 0.0)
        self.knows_its_ground = name in self._grounds  # models of version 0.2.0 do not
        self.outcomes: dict[str, Tensor] = {}  # with the novelty, for each latent of the last step: (B, n, ...)
        self.state: Tensor | None = None
        self.reward: Tensor | None = None  # of the last step: its rewards' sum, or with none in the data its success
        self.success: Tensor | None = None  # the highest probability, among the last step's frames, of a done task
        self.end: Tensor | None = None  # and of the world's having ended the episode
        self.novelty: Tensor | None = None  # the highest among them. Above 1, the model is guessing

    def _scaled(self, actions: np.ndarray) -> Tensor:
        return torch.from_numpy(scale_actions(actions, self._embodiment, self.args, self._shape)).to(self.device)

    def _fit(self, frames: Any) -> Tensor:
        views = len(self.cameras)
        require(np.ndim(frames) == 5 and frames.shape[1] == views, f"reset takes frames (B, {views}, 3, H, W)")
        return fit_all(frames, *self.codec.size, self.args.fit).to(self.device)

    def _encode(self, pixels: Tensor) -> Tensor:
        """(B, V, 3, H, W) → (B, 1, V, C, h, w), with the views that pad them."""
        latents = self.codec.encode(rearrange(pixels, "b v c h w -> (b v) 1 c h w"))
        latents = rearrange(latents, "(b v) 1 c h w -> b 1 v c h w", b=len(pixels))
        return F.pad(latents, (0, 0, 0, 0, 0, 0, 0, self._shape["views"] - len(self.cameras)))

    def conditions(self, instructions: list[str], embodiment: str | None = None) -> data.Batch:
        """What the networks take beside frames and actions. Naming an embodiment makes it the current one."""
        if embodiment:
            self._choose(embodiment)
        vectors = self._text(instructions) if self._text else [text.hashed_words(words) for words in instructions]
        views = np.arange(self._shape["views"]) < len(self.cameras)
        samples = [{"views": views, "skip": 1, "embodiment": self._embodiment["id"], "text": row} for row in vectors]
        return data.to_device(data.collate(samples), self.device)

    def reset(
        self,
        frames: Any,
        instruction: str | list[str] = "",
        embodiment: str | None = None,
        pose: Any = None,
        seed: int = 0,
        state: Any = None,
    ) -> None:
        """Start from frames of any size, channels first or last. svd wants the robot's `pose` (B, A) in them too.

        `state` is (B, S), in raw units. Without it, or where it is NaN, the model reads it off the frames.
        """
        self._choose(embodiment)
        self._batch = {}
        pixels = self._fit(frames)
        count = len(pixels)
        texts = [instruction] * count if isinstance(instruction, str) else instruction
        require(len(texts) == count, f"there are {len(texts)} instructions for {count} starts")

        latents = self._encode(pixels)
        real = latents[:, :, : len(self.cameras)]
        self._lead_ins = list(real)  # for Wan's decoder
        self._start = fit_all(frames, *self.size, self.args.fit).to(self.device)[:, None] / 255
        self._painted_start = decode_views(self.codec, real)
        length = self.history
        self._past = repeat(latents, "b 1 ... -> b t ...", t=length)
        self._ahead = self._past[:, :0]  # an unfinished chunk
        self._actions: Tensor | None = None  # those that led to all of these
        if pose is not None:
            require(np.shape(pose) == (count, self.action_dim), f"pose must be ({count}, {self.action_dim})")
            self._actions = self._scaled(
                np.tile(np.asarray(pose)[:, None, None], (1, length, self.actions_per_latent, 1))
            )

        seeds = np.random.default_rng(seed).integers(2**31, size=count)
        resting = rest.entries(self._embodiment, self.args, self._shape)
        if pose is not None:  # then the first action shows how far the robot has to go
            resting["motion"] = np.float32(1)
        batch = data.to_device(data.collate([resting | {"seed": seed} for seed in seeds]), self.device)
        batch |= self.conditions(texts)
        batch["start_state"] = self.scaled_state(state, count)
        if self.knows_its_ground:
            batch["recent"] = self._grounds[self._name].recent_at(latents)
        self._state = self._begin(self._model.standardise(latents, batch["views"]), batch["start_state"], batch)
        self.state = self._raw_state(self._state) if self.state_dim else None
        self._batch = batch

    def _begin(self, frame: Tensor, given: Tensor, batch: data.Batch) -> Tensor:
        return self._outcomes.begin(frame, given, batch) if self._outcomes else given.nan_to_num()

    def restart(self, rows: list[int], *starts: Any, **options: Any) -> None:
        """Reset only these episodes of the batch. The other arguments are `reset`'s, for as many starts as rows."""
        require(self._batch, "call reset before restart")
        fresh = copy.copy(self)
        fresh.reset(*starts, **options)
        require(len(fresh._past) == len(rows), f"there are {len(fresh._past)} starts for {len(rows)} rows")
        require(fresh._embodiment is self._embodiment, "the episodes of a batch share one embodiment")

        def merged(ours: Tensor, theirs: Tensor) -> Tensor:
            return ours.index_copy(0, torch.tensor(rows, device=self.device), theirs.to(ours.dtype))

        if self._actions is not None:
            self._settle(self._ahead.shape[1])
            self._actions = merged(self._actions, self._actions[rows] if fresh._actions is None else fresh._actions)
        self._batch.setdefault("start_state", self.scaled_state(None, len(self._past)))
        self._batch = {name: merged(value, fresh._batch[name]) for name, value in self._batch.items()}
        for row, lead_in in zip(rows, fresh._lead_ins):
            self._lead_ins[row] = lead_in
        for name in ("_past", "_start", "_painted_start", "_state", "state"):
            if getattr(self, name, None) is not None:
                setattr(self, name, merged(getattr(self, name), getattr(fresh, name)))

    def remember(self, row: int, frames: np.ndarray, actions: np.ndarray) -> None:
        """Tell the novelty what led to a start: frames (T, V, 3, H, W) up to it, and raw actions (T, n, A) to each."""
        if self.knows_its_ground:
            ground = self._grounds[self._name]
            latents = self._encode(self._fit(frames)).transpose(0, 1)
            recent = ground.recent_at(latents[:, :1])
            _, self._batch["recent"][row : row + 1] = ground.novelty(latents, self._scaled(actions)[None], recent)

    def scaled_state(self, state: Any, count: int) -> Tensor:
        """Raw (count, S), or None for one that is unknown."""
        raw = np.full((count, self.state_dim), np.nan)
        if state is not None:
            require(self.state_dim, "this model takes no state: it was trained without one")
            raw = torch.as_tensor(state).detach().cpu().double().numpy()
            wanted = (count, self.state_dim)
            require(raw.shape == wanted and not np.isinf(raw).any(), f"state must be finite {wanted}, not {raw.shape}")
        return torch.from_numpy(scale_state(raw, self._embodiment, self._shape)).to(self.device)

    def _raw_state(self, state: Tensor) -> Tensor:
        mean, deviation = state.new_tensor(self._embodiment["state"])
        return state[..., : self.state_dim] * deviation + mean

    def _predict(self, latents: Tensor, actions: Tensor, state: Tensor, batch: data.Batch) -> data.Batch:
        """Standardised outcomes, as `Outcomes` gives them. Success that was labelled replaces the data's own."""
        predicted = self._outcomes(latents, actions, state, batch) if self._outcomes else {"state": state[:, None]}
        if self._success and self._name in self._labelled:
            predicted["success"] = self._success(latents[:, 1:], batch)
        return predicted

    def _keep(self, predicted: data.Batch) -> None:
        """A step's standardised outcomes, in raw units."""
        self._state = predicted["state"][:, -1]
        self.outcomes = {}
        if "state" in self.predicts:
            self.outcomes["state"] = self._raw_state(predicted["state"])
            self.state = self.outcomes["state"][:, -1]
        if "success" in self.predicts:
            self.outcomes["success"] = predicted["success"].sigmoid()
            self.success = self.outcomes["success"].amax(1)
            self.reward = self.success
        if "end" in self.predicts:
            self.outcomes["end"] = predicted["end"].sigmoid()
            self.end = self.outcomes["end"].amax(1)
        if "reward" in self.predicts:
            mean, deviation = self._embodiment["reward"]
            self.outcomes["reward"] = predicted["reward"] * deviation + mean
            self.reward = self.outcomes["reward"].sum(1)

    def _read_outcomes(self, latents: Tensor, actions: Tensor, raw: np.ndarray) -> None:
        """From the current frame and the step's, the scaled actions that led to each, and the step's raw ones."""
        standardised = self._model.standardise(latents, self._batch["views"])
        self._keep(self._predict(standardised, actions[:, 1:], self._state, self._batch))
        if self.knows_its_ground:
            far, self._batch["recent"] = self._grounds[self._name].novelty(latents, actions, self._batch["recent"])
            self.outcomes["novelty"] = far.maximum(far.new_tensor(novelty.beyond_range(raw, self._embodiment).max(2)))
            self.novelty = self.outcomes["novelty"].amax(1)

    def step(self, actions: Any) -> Tensor:
        """The frames that these actions lead to: one for each `actions_per_latent` of them (Wan's VAE gives four)."""
        shown = self.advance(actions)
        if self.codec.time_factor > 1:
            frames = decode_views(self.codec, self._lead_ins, shown[:, 1:])
            seen = [torch.cat(parts) for parts in zip(self._lead_ins, shown[:, 1:])]
            self._lead_ins = [latents[codecs.lead_in(len(latents))] for latents in seen]
        else:
            frames = decode_views(self.codec, shown[:, :1], shown[:, 1:])
        frames = self._drawer(frames, shown[:, 1:], self._start, self._painted_start, self._batch["embodiment"])
        return frames.mul(255).round().byte()

    def advance(self, actions: Any) -> Tensor:
        """`step`, for an episode that nobody looks at. It returns the latents, from the current frame's on."""
        require(self._batch, "call reset before step")
        count, length = self._past.shape[:2]
        per_latent = self.actions_per_latent
        raw = torch.as_tensor(actions).detach().float().cpu().numpy()
        fits = raw.ndim == 3 and len(raw) == count and raw.shape[2] == self.action_dim
        fits = fits and raw.shape[1] > 0 and raw.shape[1] % per_latent == 0
        wanted = f"({count}, n × {per_latent}, {self.action_dim})"
        require(fits and np.isfinite(raw).all(), f"step takes finite actions {wanted}, not {raw.shape}")
        if self.action_choices:
            are_known = discrete.are_among([raw], np.array(self.action_choices, np.float32))
            require(are_known, f"this model's actions are discrete, and each must be one of {self.action_choices}")

        raw = raw.reshape(count, -1, per_latent, self.action_dim)
        new_actions = self._scaled(raw)
        if self._actions is None:
            self._actions = new_actions[:, :1].expand(-1, length, -1, -1)
        all_actions = torch.cat([self._actions, new_actions], 1)
        precision = "fp32" if ranks.is_laptop(self.device) else self.args.precision
        with ranks.autocast(self.device, precision):
            future = imagine(
                self.sample_chunk, self._model, self._past, self._batch | {"actions": all_actions}, self.args
            )
        frames = slice(-1 - new_actions.shape[1], None)
        latents = torch.cat([self._past, future], 1)[:, frames]
        self._read_outcomes(latents, all_actions[:, frames], raw)

        # dit goes on with an unfinished chunk next time, so that many short steps give the frames of one long one.
        unfinished = 0 if self._model.redraws_current else future.shape[1] % (self.args.num_frames - 1)
        self._ahead = future
        self._actions = all_actions
        self._settle(future.shape[1] - unfinished)
        return latents[:, :, : len(self.cameras)]

    def advance_blind(self, actions: np.ndarray) -> None:
        """`advance`, for the outcomes alone, by --state_dynamics. The frames stay behind."""
        assert self._outcomes
        scaled = self._scaled(actions.reshape(len(actions), -1, self.actions_per_latent, self.action_dim))
        self._keep(self._outcomes.blind(self._state, scaled, self._batch))

    def nearest_frames(self, actions: Any, first_actions: Any = None) -> Tensor | None:
        """The baseline of `Drawer.nearest_by_action`, in [0, 1], for actions as `step` takes them."""
        if not self._drawer.kept:
            return None
        shape = len(actions), -1, self.actions_per_latent, self.action_dim
        first = None if first_actions is None else self._scaled(np.reshape(first_actions, shape))
        scaled = self._scaled(np.reshape(actions, shape))
        return self._drawer.nearest_by_action(scaled, self._start, self._batch["embodiment"], first)

    def _settle(self, count: int) -> None:
        """So many of the latents ahead become the past."""
        assert self._actions is not None
        if count:
            settled = self._actions[:, self._past.shape[1] - 1 :][:, : count + 1]
            self._batch["motion"] = rest.motions(settled, self._batch)[:, -1]
            self._batch.pop("start_state", None)
        self._past = self._forget(torch.cat([self._past, self._ahead[:, :count]], 1), count)
        self._ahead = self._ahead[:, count:]
        self._actions = self._forget(self._actions, count)
        self._batch["seed"] += count

    def _forget(self, rows: Tensor, count: int) -> Tensor:
        """Without the oldest so many. With --keep_first, the first one stays."""
        kept = min(1, self.args.keep_first)
        return torch.cat([rows[:, :kept], rows[:, kept + count :]], 1)

    # An agent learns in standardised latents and scaled actions, with the gradient flowing through the frozen model.

    def perceive(self, frames: Any, batch: data.Batch) -> Tensor:
        """Frames (B, V, 3, H, W) under these `conditions` → the past (B, T, ...) of a start there."""
        frame = self._model.standardise(self._encode(self._fit(frames)), batch["views"])
        return repeat(frame, "b 1 ... -> b t ...", t=self.history)

    def follow(self, past: Tensor, state: Tensor, frame: Tensor, actions: np.ndarray, batch: data.Batch) -> Tensor:
        """The state after raw actions (B, actions_per_latent, A) have led from `past` to a true, standardised frame."""
        predicted = self._predict(torch.cat([past[:, -1:], frame], 1), self._scaled(actions[:, None]), state, batch)
        return predicted["state"][:, 0]

    def _widened(self, actions: Tensor) -> Tensor:
        """An actor's (B, actions_per_latent, A) → (B, 1, ...), as `scale_actions` has them."""
        if columns := turning(self._embodiment):
            phases = math.pi * actions[..., columns]
            actions = actions.index_copy(2, torch.tensor(columns, device=self.device), phases.sin())
            actions = torch.cat([actions, phases.cos()], 2)
        rows, width = action_shape(self.args, self._shape)
        return F.pad(actions, (0, width - actions.shape[2], 0, rows - actions.shape[1]))[:, None]

    def dream(self, past: Tensor, state: Tensor, actions: Tensor, batch: data.Batch) -> tuple[Tensor, data.Batch]:
        """One frame on, by scaled actions (B, actions_per_latent, A). Returns the new past and the outcomes."""
        require(not self._model.redraws_current, "svd makes whole chunks in many steps, too slowly to learn in")
        self._model.requires_grad_(False)  # only here, since torch then takes kernels that round differently
        actions = self._widened(actions)
        context = past[:, :: self.args.history_gap].clone()
        context[:, : self.args.keep_first] = past[:, :1]
        inputs = batch | {"actions": torch.cat([batch["acted"].expand(-1, context.shape[1], -1, -1), actions], 1)}
        batch["acted"] = actions
        frame = self.sample_chunk(self._model, context, torch.randn_like(past[:, -1:]), inputs, self.args)
        predicted = self._predict(torch.cat([past[:, -1:], frame], 1), actions, state, batch)
        past = self._forget(torch.cat([past, frame], 1), 1)
        return past, {name: value[:, 0] for name, value in predicted.items()}

    def dream_blind(self, state: Tensor, actions: Tensor, batch: data.Batch) -> data.Batch:
        """The outcomes of `dream`, from the state alone, by --state_dynamics."""
        assert self._outcomes
        return {name: value[:, 0] for name, value in self._outcomes.blind(state, self._widened(actions), batch).items()}

    def recall(self, frame: Tensor, poses: np.ndarray) -> data.Batch:
        """What `dream` and `novelty_of` keep of starts: standardised frames, and the raw actions (B, A) to those."""
        acted = self._scaled(poses[:, None, None].repeat(self.actions_per_latent, 2))
        if not self.knows_its_ground:
            return {"acted": acted}
        recent = self._grounds[self._name].recent_at(frame[:, None] * self._model.std + self._model.mean)
        return {"acted": acted, "meant": acted, "recent": recent}

    @torch.no_grad()
    def novelty_of(self, before: Tensor, after: Tensor, actions: Tensor, batch: data.Batch) -> Tensor:
        """(B,), of a step that was dreamt, between two standardised frames. It updates what `batch` recalls."""
        if not self.knows_its_ground:
            return before.new_zeros(len(before))
        latents = torch.stack([before, after], 1) * self._model.std + self._model.mean
        actions = torch.cat([batch["meant"], self._widened(actions)], 1)
        far, batch["recent"] = self._grounds[self._name].novelty(latents, actions, batch["recent"])
        batch["meant"] = actions[:, 1:]
        return far[:, 0]

    def state_of(self, past: Tensor, raw: np.ndarray | None, batch: data.Batch) -> Tensor:
        """At a start: the raw state (B, S), and where that is NaN what the last frame shows."""
        return self._begin(past[:, -1:], self.scaled_state(raw if self.state_dim else None, len(past)), batch)

    def standardised(self, latents: np.ndarray, batch: data.Batch) -> Tensor:
        """A cache's (N, V, C, h, w), with a row of `conditions` for each, or one for all."""
        padded = torch.from_numpy(data.pad_to(latents.astype(np.float32), self._shape["views"], *latents.shape[2:]))
        return self._model.standardise(padded.to(self.device)[:, None], batch["views"])[:, 0]

    def learn_success(self, latents: Tensor, labels: Tensor, batch: data.Batch, failures: dict[str, int]) -> None:
        """From standardised frames (N, ...), for the embodiments that `failures` names."""
        self._success = success.Success(self.args, self._shape).to(self.device)
        self._success.fit(latents, labels, batch)
        self._labelled = failures
        self._choose(self._name)

    def read_success(self, latents: Tensor, batch: data.Batch) -> Tensor:
        """What that has learned, for such frames: chances (N,)."""
        assert self._success
        return self._success(latents[:, None], batch)[:, 0].sigmoid()

    def save_success(self, folder: Path) -> None:
        assert self._success
        success.save(folder, self._success, self.latent_identity, self._labelled)
