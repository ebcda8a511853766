"""How far a step is from anything that the model was trained on.

A step is compared with a bounded sample of training steps. Those that look most like it, and have lately moved most
like it, are its neighbours. Its novelty joins three distances. One is from the nearest of them. One is from their
actions' recent changes, which finds a can that is lifted by a hand that never closed. One is from any step's actions.

The scale is split conformal (Vovk et al., 2005): each training episode is measured against the others' steps, and
nine in ten stay below 1 throughout.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import data
from parts.ctrlworld.reader import Reader
from parts.robots.embodiments import Embodiment, has_embodiment
from support import ranks
from support.checkpoints import Checkpoint
from support.storage.files import digest

STEPS = 6000  # that are kept for each embodiment
EPISODES = 300  # that they come from
FRAMES = 300  # in each, at most
AXES = 32  # of the latents
NEIGHBOURS = 20
MEMORY = 0.9  # the share of a change that is still recent a frame later
COVERAGE = 0.9


@dataclass
class Ground:
    """One embodiment's known ground.

    A step is a row: its first frame, the frames' recent change, the actions' recent change, and its mean action.
    """

    mean: Tensor  # of its cameras' latents
    axes: Tensor  # along which they vary most
    scales: Tensor  # of a step's columns
    weights: Tensor  # of each action's recent change, among neighbours
    steps: Tensor  # scaled
    owners: Tensor  # for each, a number that stands for its episode
    limit: Tensor  # the distance whose novelty is 1

    def stored(self) -> dict[str, Tensor]:
        """It shares the `limit`, which evaluations change."""
        return {field.name: getattr(self, field.name) for field in fields(self)} | {"steps": self.steps.half()}

    @classmethod
    def restored(cls, stored: dict[str, Any], device: torch.device | str) -> "Ground":
        ground = cls(*(stored[field.name].to(device) for field in fields(cls)))
        ground.keep(ground.steps.float())
        return ground

    def keep(self, steps: Tensor) -> None:
        """With the parts that are searched, laid out so that a search is one product."""
        self.steps = steps
        parts = {
            "frame": steps[:, : self.width],
            "seen": steps[:, : 2 * self.width],
            "done": steps[:, 2 * self.width :],
        }
        self.tables = {name: (part.square().sum(1), -2 * part.T.contiguous()) for name, part in parts.items()}

    @property
    def width(self) -> int:
        """Of a frame, in a step's row."""
        return self.axes.shape[1] + 1

    @property
    def recent(self) -> slice:
        """The columns of both recent changes."""
        return slice(self.width, -len(self.weights))

    def frames(self, latents: Tensor) -> Tensor:
        """(B, n, ...) → (B, n, width): where they lie along the axes, and how far off those."""
        centred = latents.flatten(2)[..., : len(self.mean)].float() - self.mean
        along = centred @ self.axes
        return torch.cat([along, (centred - along @ self.axes.T).norm(dim=-1, keepdim=True)], -1)

    def nearest(
        self, parts: Tensor, table: str, owner: Tensor | None, count: int = NEIGHBOURS
    ) -> tuple[Tensor, Tensor]:
        """Of the kept steps nearest to these parts of scaled rows, which are the `owner`'s own, and their places."""
        squares, products = self.tables[table]
        distances = torch.addmm(squares, parts, products)  # squared, less a constant
        if owner is not None:
            distances.masked_fill_(owner[:, None] == self.owners, math.inf)
        least, places = distances.topk(min(count, len(self.steps)), largest=False)
        return least.isinf(), places

    def recent_at(self, latents: Tensor, owner: Tensor | None = None) -> Tensor:
        """A start (B, 1, ...) has no past, so it takes the least recent changes of the steps that look like it."""
        _, alike = self.nearest(self.frames(latents)[:, 0] * self.scales[: self.width], "frame", owner)
        recent = self.steps[alike, self.recent]
        least = recent.norm(dim=-1).argmin(1, keepdim=True)
        return recent.take_along_dim(least[..., None], 1)[:, 0] / self.scales[self.recent]

    def recent_after(self, latents: Tensor, actions: Tensor) -> Tensor:
        """Of one recording (1, T, ...) that leads up to a start."""
        return self.rows(latents, actions, self.recent_at(latents[:, :1]))[0, -1, self.recent]

    def rows(self, latents: Tensor, actions: Tensor, recent: Tensor) -> Tensor:
        """(B, n, columns), from the current frame and n more, the scaled actions that led to each, and `recent`."""
        frames = self.frames(latents)
        means = actions.mean(2)
        path = [recent]
        for change in torch.cat([frames, means], -1).diff(dim=1).unbind(1):
            path.append(MEMORY * (path[-1] + change))
        return torch.cat([frames[:, :-1], torch.stack(path[1:], 1), means[:, 1:]], -1)

    def gaps(self, rows: Tensor, owner: Tensor | None = None) -> Tensor:
        """The three distances (N, 3), of rows (N, columns)."""
        rows = rows * self.scales
        seen = slice(2 * self.width)
        done = slice(seen.stop, None)
        is_own, neighbours = self.nearest(rows[:, seen], "seen", owner)
        differences = rows[:, None] - self.steps[neighbours]
        looks = differences[:, 0, seen].norm(dim=-1)
        surprises = (differences[..., seen.stop : self.recent.stop] * self.weights).norm(dim=-1)
        surprise = surprises.masked_fill(is_own, math.inf).amin(1)
        _, alike = self.nearest(rows[:, done], "done", owner, 1)
        return torch.stack([looks, surprise, (rows - self.steps[alike[:, 0]])[:, done].norm(dim=-1)], 1)

    def novelty(self, latents: Tensor, actions: Tensor, recent: Tensor) -> tuple[Tensor, Tensor]:
        """(B, n), and the `recent` changes after these frames."""
        rows = self.rows(latents, actions, recent)
        distances = self.gaps(rows.flatten(0, 1)).norm(dim=1).view(rows.shape[:2])
        return (distances / self.limit).nan_to_num(math.inf), rows[:, -1, self.recent]

    def gaps_of_episode(self, window: data.Window, latents: Tensor, actions: Tensor) -> Tensor:
        """Of a training episode, true or imagined, as a batch of one."""
        owner = torch.tensor([owner_of(window)])
        return self.gaps(self.rows(latents, actions, self.recent_at(latents[:, :1], owner))[0], owner)


def beyond_range(actions: np.ndarray, embodiment: Embodiment) -> np.ndarray:
    """The novelty of raw actions (..., A) that scaling may hide: it clips some, and drops those that never moved."""
    low = np.array(embodiment["low"])
    high = np.array(embodiment["high"])
    spans = (high - low)[high - low > 1e-8]
    allowed = np.where(high - low > 1e-8, (high - low) / 2, 0.1 * np.median(spans) if len(spans) else 1e-3)
    excess = np.maximum(low - actions, actions - high) / allowed
    is_angle = np.array(embodiment.get("angles", [np.zeros(len(low))])[0]) > 0
    return np.where(is_angle, 0, excess).max(-1).clip(0)


def episodes_of(train: data.Windows, name: str) -> list[data.Window]:
    """Stretches of an embodiment's training episodes. Long ones are cut into parts, and so is a lone one."""
    whole = [window for window in train.episodes() if has_embodiment(name, window)]
    parts = []
    for window in data.thinned(whole, EPISODES):
        count = max(math.ceil((window.end - window.first) / FRAMES), 2 if len(whole) == 1 else 1)
        ends = np.unique(np.linspace(window.first, window.end - 1, count + 1).astype(int)).tolist()
        parts += [replace(window, start=first, first=first, end=last + 1) for first, last in itertools.pairwise(ends)]
    return list(data.thinned(parts, EPISODES))


def owner_of(window: data.Window) -> int:
    """The same number whenever the run is resumed, even if its dataset has grown."""
    return int(digest([window.cache.names[window.episode], window.dataset, window.first])[:15], 16)


def recorded(reader: Reader, window: data.Window) -> tuple[Tensor, Tensor]:
    """A stretch's latents and scaled actions, as a batch of one."""
    batch = data.collate([reader.rows(window, np.arange(window.first, window.end))])
    return batch["latents"].float(), batch["actions"]


def limit_of(worst: list[float]) -> float:
    rank = min(len(worst), math.ceil(COVERAGE * (len(worst) + 1)))
    return max(1e-3, sorted(worst)[rank - 1])


def find_ground(episodes: list[data.Window], reader: Reader, views: int) -> Ground:
    """Its limit suits true latents, until an evaluation sets it by imagined ones."""
    some = [data.thinned(recorded(reader, window)[0][0, :, :views], 1000 // len(episodes) + 1) for window in episodes]
    latents = torch.cat(some).flatten(1)
    axes = torch.linalg.svd(latents - latents.mean(0), full_matrices=False).Vh[:AXES].T.contiguous()
    weights = torch.ones(reader.shape["action_dim"])
    ground = Ground(latents.mean(0), axes, torch.empty(0), weights, torch.empty(0), torch.empty(0), torch.ones(()))
    by_episode = [ground.rows(*recorded(reader, window), torch.zeros(()))[0] for window in episodes]
    owners = torch.cat([torch.full((len(own),), owner_of(window)) for window, own in zip(episodes, by_episode)])
    kept = np.random.default_rng(0).permutation(len(owners))[:STEPS]
    rows = torch.cat(by_episode)[kept]
    ground.owners = owners[kept]

    # The four parts of a row count alike. An action surprises as far as the neighbours usually foretell it.
    seen = 2 * ground.width
    parts = rows.split([ground.width, ground.width, len(weights), len(weights)], 1)
    ground.scales = torch.cat([(part.var(0).sum() + 1e-4).rsqrt().expand(part.shape[1]) for part in parts])
    ground.keep(rows * ground.scales)
    _, neighbours = ground.nearest(ground.steps[:2000, :seen], "seen", ground.owners[:2000])
    changes = parts[2]
    explained = 1 - (changes[neighbours].mean(1) - changes[:2000]).square().mean(0) / (changes.var(0) + 1e-9)
    ground.weights = explained.clamp(0.2, 1) ** 2

    # Each distance is measured by its own limit. That of looks counts half: every episode looks a little new.
    worst = torch.stack([ground.gaps_of_episode(window, *recorded(reader, window)).amax(0) for window in episodes])
    looks, surprise, acts = (max(limit_of(column), 0.05) for column in worst.T.tolist())
    ground.scales[:seen] /= 2 * looks
    ground.scales[seen:] /= acts
    ground.weights *= acts / surprise
    ground.keep((rows * ground.scales).half().float())
    gaps = [ground.gaps_of_episode(window, *recorded(reader, window)) for window in episodes]
    ground.limit.fill_(limit_of([own.norm(dim=1).max().item() for own in gaps]))
    return ground


def open_grounds(
    train: data.Windows, reader: Reader, saved: Checkpoint | None, start: Checkpoint | None
) -> dict[str, Ground]:
    """By embodiment. A robot of --init that these data lack keeps its own, if its rows are padded as they were."""
    before = saved or start
    stored = before.extra["grounds"] if before and before.extra["shape"] == reader.shape else {}
    grounds = {name: Ground.restored(stored[name], "cpu") for name in stored}
    for name, embodiment in reader.embodiments.items():
        episodes = episodes_of(train, name)
        if len(episodes) > 1 and not (saved and name in grounds):
            grounds[name] = ranks.on_first(partial(find_ground, episodes, reader, len(embodiment["cameras"])))
    return grounds


def calibrate(
    ground: Ground, episodes: list[data.Window], reader: Reader, imagine: Callable[..., Any], device: torch.device
) -> None:
    """Set the limit by these training episodes, as `imagine(batch, actions)` has them from their first frames."""
    worst = []
    size = reader.args.batch_size
    for first in ranks.share(range(0, len(episodes), size)):
        some = episodes[first : first + size]
        frames = max(window.end - window.first for window in some) - 1
        batch = data.collate([reader.imagined_rollout(frames, window) for window in some])
        imagined, _ = imagine(data.to_device(batch, device), batch["actions"].to(device))
        latents = torch.cat([batch["latents"][:, -1:].float(), imagined.float().cpu()], 1)
        for window, own, actions in zip(some, latents, batch["actions"][:, -1 - frames :]):
            length = window.end - window.first
            gaps = ground.gaps_of_episode(window, own[None, :length], actions[None, :length])
            worst.append(gaps.norm(dim=1).max().item())
    worst = [value for values in ranks.gather(worst) for value in values]
    if np.isfinite(worst).all():
        ground.limit.fill_(limit_of(worst))
