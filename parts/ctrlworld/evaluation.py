"""The world model's held-out scores and its video."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import data
from parts.ctrlworld.conditioning import EVENTS, scale_actions
from parts.ctrlworld.drawing import decode_views
from parts.ctrlworld.inputs import Inputs
from parts.ctrlworld.outcomes import Outcomes
from parts.ctrlworld.trained import Rollout
from parts.legacy.kalman import Kalman
from parts.robots.embodiments import embodiment_of
from sources import World
from support import flags, metrics, ranks, video
from support.dino import DINO, Dino, dino_for_training
from support.errors import require
from support.flags import Args, Switch, integer
from support.logger import say
from support.run import Run


def add_output_flags(parser: flags.ArgumentParser) -> None:
    group = parser.add_argument_group("pictures")
    group.add_argument("--redraw", action=Switch, default=True, help="sharpen predictions by warping real frames")
    group.add_argument("--kept_frames", type=integer(), default=1000, help="reference frames to store for warping")
    group.add_argument(
        "--size", type=integer(), default=0, help="height of a predicted frame; 0 is up to twice the codec's"
    )
    group.add_argument("--video_num_chunks", type=integer(1), default=4, help="chunks in a scored or filmed rollout")

    group = parser.add_argument_group("logs")
    group.add_argument("--video_every", type=integer(), help="steps between videos; each evaluation writes one too")
    group.add_argument("--video_episode", type=integer(), default=0, help="which held-out episode to film")
    group.add_argument("--no_sample_video", action=Switch, help="write no videos")
    group.add_argument("--video_save_local", action=Switch, default=True, help="if false, W&B alone keeps old videos")
    group.add_argument("--decode_chunk_size", type=integer(), default=0, help="frames decoded at once; 0 chooses")
    group.add_argument("--lpips_weights", type=flags.path, help="AlexNet's ImageNet weights, to score LPIPS")

    group = parser.add_argument_group("locations")
    group.add_argument("--dino", type=flags.folder_or_name, default=DINO, help="DINOv2 model to score with, or none")

    group = parser.add_argument_group("command")
    group.add_argument("--export", type=flags.path, help="write the final weights here, as a published checkpoint")


class Evaluator:
    """Held-out scores, each beside its baselines, against the true pixels; with no decoder, against the latents."""

    def __init__(
        self,
        args: Args,
        run: Run,
        inputs: Inputs,
        rollout: Rollout,
        read: Callable[..., data.Sample],
        loss: Callable[..., Tensor],
    ) -> None:
        """The last three are the trainer's: its rollout, and what reads a training window and gives its loss."""
        val = inputs.val
        codec = inputs.codec
        device = run.device
        self.args = args
        self.reader = inputs.reader
        self.codec = codec
        self.drawer = inputs.drawer
        self.run = run
        self.train = inputs.train
        self.dino = dino_for_training(args.dino, self.drawer.size, args.smoke, device) if codec.decodes else None
        self.device = device
        self.rollout = rollout
        self.read = read
        self.loss = loss
        self.now = args.num_history * args.history_gap  # the current frame's place in a sample

        self.held_out = val
        # Up to 64 episodes of each dataset are scored, and only those need their pixels.
        scored = []
        self.pixels: dict[int, data.EpisodeCache] = {}
        for dataset, cache in enumerate(val.caches):
            stretches = data.thinned(val.of_dataset(dataset), 64)
            scored.append(stretches)
            if codec.decodes and len(stretches):
                items = [cache.index["item"][episode] for episode in stretches[:, 1]]
                self.pixels[dataset] = data.EpisodeCache(cache.source, args, self.drawer.size, only=items).prepare()
                is_whole = self.pixels[dataset].index["item"] == items
                require(is_whole, f"held-out episodes of {cache.source.name} lack video")
        self.episodes = data.Windows(val.caches, np.concatenate(scored), args.num_frames)
        longest = int(self.episodes.counts.max()) + args.num_frames - 2  # future frames in one episode
        chunk = min(args.eval_frames or args.num_frames - 1, longest)
        self.val = data.Windows(val.caches, self.episodes.stretches, chunk + 1)

        chunks = min(args.video_num_chunks, math.ceil(self.val.counts.max() / chunk))
        if chunks < args.video_num_chunks:
            say(f"rollouts have {chunks} chunks: no held-out episode is long enough for {args.video_num_chunks}")
        self.rollouts = data.Windows(val.caches, self.val.stretches, 1 + chunks * chunk)
        count = len(self.rollouts.stretches)
        if count < len(val.stretches):
            say(
                f"rollouts are scored on {count} of {len(val.stretches)} held-out episodes; `run.sh evaluate` takes all"
            )
        require(args.video_episode < count, f"--video_episode {args.video_episode}: there are {count}, from 0")
        filmed = self.rollouts.window(args.video_episode).cache
        self.fps = filmed.source.fps / filmed.stride
        lpips = metrics.find_lpips("alex", args.lpips_weights, min(self.drawer.size), download=False)
        self.lpips = None if isinstance(lpips, str) else lpips.to(device)

    def sample(self, windows: data.Windows, window: data.Window, rng: np.random.Generator) -> data.Sample:
        """A rollout's inputs, with another window's actions as "shuffled", and the true "pixels"."""
        future = windows.span - 1
        sample = self.reader.rollout(future, window, rng)
        other = window
        for _ in range(100):
            drawn = windows.draw(rng)
            if embodiment_of(drawn) == embodiment_of(window) and drawn != window:
                other = drawn
                break
        other_actions = self.reader.rollout(future, other, rng)["actions"]
        sample |= self.reader.labels(window, window.start + np.arange(future + 1))
        sample["shuffled"] = np.concatenate([sample["actions"][: self.now + 1], other_actions[self.now + 1 :]])
        if self.codec.decodes:
            cache = self.pixels[window.dataset]
            frames = cache.frames(cache.index["item"].index(window.fact("item")))
            factor = self.codec.time_factor
            pixels = frames[window.start * factor : (window.start + future) * factor + 1]
            sample["pixels"] = data.pad_to(pixels, len(sample["views"]), *pixels.shape[2:])
        return sample

    def show(self, batch: data.Batch, future: Tensor) -> Tensor:
        """Latents as what is scored: pixels, if there is a decoder."""
        if not self.codec.decodes:
            return future.float()
        return self.drawn(batch, decode_views(self.codec, self.current(batch), future), future)

    def drawn(self, batch: data.Batch, decoded: Tensor, latents: Tensor) -> Tensor:
        decoded_start = self.decoded_start(batch) if self.drawer.redraws or self.args.legacy else decoded
        return self.drawer(decoded, latents, batch["pixels"][:, :1] / 255, decoded_start, batch["embodiment"])

    def nearest(self, batch: data.Batch, is_sharp: bool = False) -> dict[str, Tensor]:
        """That baseline's guess, if there are pictures: a mean of frames for PSNR, or a sharp one for DINO."""
        if not self.drawer.kept:
            return {}
        actions = batch["actions"][:, self.now + 1 :].repeat_interleave(self.codec.time_factor, 1)
        start = batch["pixels"][:, :1] / 255
        first_actions = None if is_sharp else actions[:, :1]
        return {"_nearest": self.drawer.nearest_by_action(actions, start, batch["embodiment"], first_actions)}

    def current(self, batch: data.Batch) -> Tensor | list[Tensor]:
        if "lead_in" in batch:
            return [latents[:length] for latents, length in zip(batch["lead_in"], batch["lead_in_length"].tolist())]
        return batch["latents"][:, self.now : self.now + 1]

    def decoded_start(self, batch: data.Batch) -> Tensor:
        return decode_views(self.codec, self.current(batch))

    def imagined(self, model: Any, batch: data.Batch, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The latents and states after the current frame. `actions` begin with those of the past."""
        known = self.now + 1
        latents = model.standardise(batch["latents"][:, :known], batch["views"])
        past = batch | {"latents": latents, "actions": actions[:, :known]}
        with ranks.autocast(self.device, self.args.precision):
            frames, states, _ = self.rollout(model, past, actions[:, known:], self.args)
        return model.unstandardise(frames), states

    def predict(self, model: Any, batch: data.Batch, actions: Tensor) -> Tensor:
        future, _ = self.imagined(model, batch, actions)
        return self.show(batch, future)

    def truth(self, batch: data.Batch) -> Tensor:
        """The current frame and those after it."""
        return batch["pixels"] / 255 if self.codec.decodes else batch["latents"][:, self.now :].float()

    def add_errors(
        self, scores: metrics.Averages, errors: Tensor, prefix: str = "", suffix: str = "", episode: Any = None
    ) -> None:
        if self.codec.decodes:
            scores.add_psnr(f"{prefix}psnr{suffix}", errors, episode)
        else:
            scores.add(f"{prefix}latent_mse{suffix}", errors, episode)

    def score_chunk(self, scores: metrics.Averages, model: Any, windows: list[data.Window], batch: data.Batch) -> None:
        truth = self.truth(batch)
        future = truth[:, 1:]
        real = batch["views"][:, None].expand(future.shape[:3])  # (B, T, V)
        predicted = self.predict(model, batch, batch["actions"])
        guesses = {
            "": predicted,
            "_copy": truth[:, :1],
            "_shuffled_actions": self.predict(model, batch, batch["shuffled"]),
        }
        if self.codec.decodes:
            guesses |= self.nearest(batch)
            guesses["_copy_codec"] = self.drawn(batch, self.decoded_start(batch), batch["latents"][:, self.now, None])
            guesses["_codec"] = self.show(batch, batch["latents"][:, self.now + 1 :])
        for suffix, guess in guesses.items():
            for window, errors, is_real in zip(windows, metrics.squared_error(guess, future), real):
                self.add_errors(scores, errors[is_real], "", suffix, window.key)
                if len(self.val.caches) > 1:
                    self.add_errors(scores, errors[is_real], f"dataset/{window.cache.source.name}/", suffix, window.key)
        if self.codec.decodes:
            some = slice(None, None, 1 if self.drawer.size == self.codec.size else 5)  # it is slow on large frames
            scores.add("ssim", metrics.ssim(predicted[real][some], future[real][some]))
            if self.lpips is not None:
                scores.add("lpips", self.lpips(predicted[real], future[real]))
        for window, errors in zip(windows, metrics.squared_error(predicted, future)):
            for view, camera in enumerate(window.cache.source.cameras):
                self.add_errors(scores, errors[:, view], prefix=f"view/{camera}/")

    def score_rollout(
        self, scores: metrics.Averages, windows: list[data.Window], batch: data.Batch, predicted: Tensor
    ) -> None:
        truth = self.truth(batch)
        future = truth[:, 1:]
        real = batch["views"][:, None].expand(future.shape[:3])
        guesses = {"": predicted, "_copy": truth[:, :1]} | self.nearest(batch)
        if self.dino and self.run.is_over:  # this and a world's measures take most of an evaluation's time
            self.score_looks(scores, self.dino, windows, truth, guesses | self.nearest(batch, is_sharp=True))
        for suffix, guess in guesses.items():
            errors = metrics.squared_error(guess, future)
            for window, own, is_real in zip(windows, errors, real):
                self.add_errors(scores, own[is_real], "rollout/", suffix, window.key)
            for ahead in range(future.shape[1]):
                self.add_errors(scores, errors[:, ahead][batch["views"]], f"horizon/{ahead + 1}/", suffix)

    def score_looks(
        self, scores: metrics.Averages, dino: Dino, windows: list[data.Window], truth: Tensor, guesses: data.Batch
    ) -> None:
        """The perceptual distance, which is slow, in each rollout's last frame alone."""
        for row, window in enumerate(windows):
            views = len(window.cache.source.cameras)
            last = truth[row, -1, :views]
            moving = dino.moving(last, truth[row, 0, :views])
            own = {suffix: guess[row, -1, :views] for suffix, guess in guesses.items()}
            for suffix, distances in dino.distances(last, own).items():
                scores.add(f"dino{suffix}", distances, window.key)
                scores.add(f"moving/dino{suffix}", distances[moving], window.key)

    def outcomes_along(
        self, outcomes: Outcomes | Kalman | None, batch: data.Batch, latents: Tensor, states: Tensor
    ) -> data.Batch:
        """Of an imagined rollout, whose standardised `latents` begin with the true current frame."""
        predicted = {"state": states}
        if outcomes:
            first = batch["state"][:, 0]
            if isinstance(outcomes, Kalman):
                first = outcomes.begin(latents[:, :1], first, batch)
            path = torch.cat([first[:, None], states], 1)
            predicted |= outcomes(latents, path, batch["actions"][:, self.now + 1 :], batch)
        return predicted

    def score_outcomes(
        self, scores: metrics.Averages, windows: list[data.Window], batch: data.Batch, predicted: data.Batch
    ) -> None:
        """Squared errors, in standardised units, beside those of the first state and of the training split's means."""
        guesses: data.Batch = {}
        if predicted["state"].isfinite().any():
            guesses |= {"state_mse": predicted["state"], "state_mse_copy": batch["state"][:, :1].nan_to_num()}
        if "reward" in predicted:
            guesses |= {"reward_mse": predicted["reward"], "reward_mse_mean": torch.zeros_like(predicted["reward"])}
        for event in [name for name in EVENTS if name in predicted]:
            rates = [self.reader.embodiments[embodiment_of(window)].get(event, 0.0) for window in windows]
            guesses[f"{event}_brier"] = predicted[event].sigmoid()
            guesses[f"{event}_brier_mean"] = torch.tensor(rates, device=self.device)[:, None]
        for name, guess in guesses.items():
            truth = batch[name.partition("_")[0]][:, 1:]
            for window, errors, is_known in zip(windows, (guess - truth).square(), truth.isfinite()):
                scores.add(name, errors[is_known], window.key)

    def score_in_world(self, scores: metrics.Averages, model: Any, windows: list[data.Window]) -> None:
        """A built-in world's own measures, from each episode's first frame alone.

        They are taken after the recorded actions ("replay"), and after 20 s under the arrow keys ("keys").
        """
        cache = windows[0].cache
        world = cache.source
        seconds = 2 if self.args.smoke else 20
        steps = math.ceil(seconds * world.fps / cache.action_count) * cache.action_count
        trials: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {"replay": [], "keys": []}  # actions, last state
        for window in windows:
            states = cache.state(window.episode)[window.first : window.end]
            trials["replay"].append((cache.actions(window.episode)[window.first + 1 : window.end], states[-1]))
            keys, steered = world.steer(np.array(states[0]), steps, np.random.default_rng(window.fact("item")))
            trials["keys"].append((keys.reshape(-1, cache.action_count, world.action_dim), steered[-1]))

        embodiment = self.reader.embodiments[embodiment_of(windows[0])]
        samples = []
        for window in windows:
            sample = self.reader.rollout(0, window, np.random.default_rng(window.fact("item")))
            start = world.render(cache.state(window.episode)[window.first], *self.drawer.size, self.args.fit)
            samples.append(sample | {"pixels": data.pad_to(start[None], len(sample["views"]), *start.shape[1:])})
        batch = data.to_device(data.collate(samples), self.device)
        batch["last_states"] *= math.nan  # the model has to estimate it
        for name, trial in trials.items():
            raw = np.stack([actions for actions, _ in trial])
            scaled = torch.from_numpy(scale_actions(raw, embodiment, self.args, self.reader.shape))
            actions = torch.cat([batch["actions"], scaled.to(self.device)], 1)
            future, _ = self.imagined(model, batch, actions)
            needed = future if self.codec.time_factor > 1 else future[:, -2:]  # a video decoder needs those before
            pictures = self.show(batch, needed)[:, -1]
            for views, (_, state) in zip(pictures.mul(255).round().byte().cpu().numpy(), trial):
                for measure, value in world.measure(views, state).items():
                    if measure in world.medians:
                        scores.add_to_median(f"{name}/{measure}", value)
                    else:
                        scores.add(f"{name}/{measure}", torch.tensor(value))

    @torch.no_grad()
    def round_trip(self) -> np.ndarray:
        """Held-out frames, above what the codec makes of them."""
        pairs = []
        for window in self.val.spread(4):
            batch = data.to_device(data.collate([self.sample(self.val, window, np.random.default_rng(0))]), self.device)
            real = batch["views"][0]
            decoded = F.interpolate(self.decoded_start(batch)[0, 0, real], self.drawer.size, mode="bilinear")
            pairs.append(torch.stack([self.truth(batch)[0, 0, real], decoded]))
        return video.labelled(video.grid(video.to_uint8(torch.cat(pairs, 1)[:, :6])), [["truth"], ["reconstruction"]])

    @torch.no_grad()
    def check_ceiling(self) -> None:
        """Say if even a perfect world model would lose to copying the last frame, because the codec loses so much."""
        count = min(32, self.args.eval_batches * self.args.batch_size)
        for dataset, cache in enumerate(self.val.caches):
            own = data.Windows(self.val.caches, self.val.of_dataset(dataset), self.val.span)
            sample = partial(self.sample, own)
            averages = metrics.Averages()
            for _, batch in data.eval_batches(own.spread(count), sample, self.args.batch_size, self.device):
                truth = self.truth(batch)[:, :, : len(cache.source.cameras)]
                future = batch["latents"][:, self.now + 1 :]
                perfect = decode_views(self.codec, self.current(batch), future)
                if self.drawer.redraws:
                    perfect = self.drawn(batch, perfect, future)
                perfect = perfect[:, :, : truth.shape[2]]
                averages.add_psnr("codec", metrics.squared_error(perfect, truth[:, 1:]))
                averages.add_psnr("copy", metrics.squared_error(truth[:, :1], truth[:, 1:]))
            psnr = averages.result()
            if psnr and psnr["codec"] < psnr["copy"]:
                say(
                    f"WARNING: on {cache.source.name}, a perfect world model would score {psnr['codec']:.1f} dB "
                    f"through this codec, and copying the last frame scores {psnr['copy']:.1f}. Train the tokenizer "
                    "for longer or on more episodes."
                )

    @torch.no_grad()
    def scores(self, model: Any, outcomes: Outcomes | Kalman | None = None) -> dict[str, float]:
        args = self.args
        scores = metrics.Averages()
        count = args.eval_batches * args.batch_size
        batches = partial(data.eval_batches, size=args.batch_size, device=self.device)
        for windows, batch in batches(self.val.spread(count), partial(self.sample, self.val)):
            self.score_chunk(scores, model, windows, batch)
        for windows, batch in batches(self.rollouts.spread(max(1, count // 4)), partial(self.sample, self.rollouts)):
            imagined, states = self.imagined(model, batch, batch["actions"])
            self.score_rollout(scores, windows, batch, self.show(batch, imagined))
            latents = model.standardise(torch.cat([batch["latents"][:, self.now, None], imagined], 1), batch["views"])
            self.score_outcomes(scores, windows, batch, self.outcomes_along(outcomes, batch, latents, states))
        for _, batch in batches(self.episodes.spread(count), self.read):
            with ranks.autocast(self.device, args.precision):
                scores.add("loss", self.loss(model, batch, args))
        for cache in self.val.caches if self.run.is_over else []:
            if self.codec.decodes and isinstance(cache.source, World) and cache.source.has_measures:
                episodes = [window for window in self.held_out.episodes() if window.cache is cache]
                for first in ranks.share(range(0, len(episodes), args.batch_size)):
                    self.score_in_world(scores, model, episodes[first : first + args.batch_size])
        result = scores.result()
        if "lpips" in result and self.codec.had_lpips:
            result["lpips_in_loss"] = 1.0
        has_chosen = isinstance(outcomes, Kalman) and "state_mse" in result
        if has_chosen and result.keys() & {"reward_mse", "success_brier", "end_brier"}:
            result["outcomes_chosen_on_held_out"] = 1.0  # whether they read the frames, or the state alone
        return metrics.headlines_first(result)

    def say_what_it_lacks(self, scores: dict[str, float]) -> None:
        if self.args.smoke or "psnr" not in scores or scores["psnr"] > scores["psnr_copy"] + 0.5:
            return
        amount = f"{len(self.train.stretches)} episodes, with {len(self.train):,} frames"
        if scores["psnr_codec"] < scores["psnr_copy"] + 3:
            cause = (
                "its codec cannot reconstruct the held-out scenes. It needs episodes of those scenes, or of many more"
            )
        else:
            cause = "it has not learned what the actions do. It lacks episodes, or steps"
        say(f"WARNING: this model is no better than copying the last frame, because {cause}: it has {amount}.")

    @torch.no_grad()
    def video(self, model: Any) -> np.ndarray:
        """Truth above prediction, over the stretch of the episode in which most changes."""
        episode = self.rollouts.window(self.args.video_episode)
        ahead = self.rollouts.span - 1
        latents = episode.cache.frames(episode.episode)[episode.first : episode.end].astype(np.float32)
        change = np.square(latents[ahead:] - latents[:-ahead]).mean((1, 2, 3, 4))
        window = self.rollouts.window(self.args.video_episode, int(change.argmax()))
        sample = self.sample(self.rollouts, window, np.random.default_rng(0))
        batch = data.to_device(data.collate([sample]), self.device)
        truth = self.truth(batch)[0]
        predicted = torch.cat([truth[:1], self.predict(model, batch, batch["actions"])[0]])
        real = batch["views"][0]
        rows = [video.side_by_side(video.to_uint8(frames[:, real])) for frames in (truth, predicted)]
        return video.labelled(np.concatenate(rows, 1), [["truth"], ["prediction"]])
