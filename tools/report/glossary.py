"""What each model does, and what each score, baseline and picture means, in words."""

from dataclasses import dataclass, replace

from support.margins import BASELINES


@dataclass
class Model:
    title: str
    job: str
    headlines: tuple[str, ...]  # its main score is the first of these that it has
    pictures: dict[str, str]  # by their files' names; the first that it has stands for the model
    note: str = ""


MODELS = {
    "tokenizer": Model(
        "Video tokenizer",
        "Encodes a frame as a few numbers, its latents, and reconstructs the frame from them.",
        ("dino", "psnr"),
        {
            "val.png": "Held-out frames, above their reconstructions.",
            "train.png": "Training frames, from the top: the truth, the masked input, the masked patches filled in, "
            "and the whole reconstruction. Without masking the first three are alike.",
        },
    ),
    "ctrlworld": Model(
        "World model",
        "Predicts every camera's next frames from the actions.",
        ("dino", "psnr", "latent_mse"),
        {
            "rollout.mp4": "A held-out episode, with a column for each camera: the truth above the prediction.",
            "codec.png": "Held-out frames, above their reconstructions by the codec, before any warping.",
        },
        "A world model can score better than its tokenizer. The tokenizer's scores are of its decoder's blurred "
        "output. The world model then warps real frames to match that output, which restores the detail.",
    ),
    "jepa": Model(
        "JEPA planner",
        "Plans the actions that reach a goal image.",
        ("success", "action_accuracy"),
        {
            "plan.mp4": "Plans as they are carried out. Each stands beside its goal, which is framed in green.",
            "plan.png": "Each row has an initial state, the held-out frames nearest to a plan's steps, and the goal.",
            "disc.png": "Held-out episodes as paths through the model's embeddings, each from its dot.",
        },
    ),
    "moe": Model(
        "Physics model",
        "Reads a scene of rigid bodies as tokens, and writes its next frames.",
        ("error_px",),
        {"scenes.mp4": "Four held-out scenes: the true objects are filled, and the model's are outlines."},
    ),
}


@dataclass
class Score:
    title: str
    meaning: str
    unit: str = ""  # dB, px or %
    lower_is_better: bool = False

    def text(self, value: float | None) -> str:
        if value is None:
            return "not finite"
        if self.unit == "%":
            return f"{100 * value:.0f}%"
        number = f"{value:.0f}" if abs(value) >= 1000 else f"{value:.1f}" if self.unit == "dB" else f"{value:.3g}"
        return f"{number} {self.unit}".strip()

    def difference(self, value: float, with_unit: bool = True) -> str:
        """With two digits at least, however small it is."""
        value *= 100 if self.unit == "%" else 1
        number = f"{value:+.2g}" if abs(value) < 1 else f"{value:+.{0 if self.unit == '%' else 1}f}"
        unit = {"%": "points"}.get(self.unit, self.unit) if with_unit else ""
        return f"{number.replace('-', '−')} {unit}".strip()

    @property
    def direction(self) -> str:
        return "Lower is better." if self.lower_is_better else "Higher is better."

    def negligible(self, reference: float) -> float:
        """A margin that is smaller than this is a tie, however sure it is."""
        return {"dB": 0.1, "%": 0.01}.get(self.unit, 0.01 * abs(reference))


SCORES = {
    "psnr": Score("PSNR", "How close the pixels are to the true ones. 3 dB more is half the squared error.", "dB"),
    "mse": Score("Squared error", "The mean over the pixels, which span 0 to 1.", "", True),
    "ssim": Score("SSIM", "How alike the local structure is; 1 is the same."),
    "lpips": Score("LPIPS", "How different the frames look to an image network; 0 is the same.", "", True),
    "dino": Score(
        "DINO distance",
        "How different the frames look to DINOv2, a pretrained vision network that none of our losses use. "
        "Unlike PSNR, it penalises blur. 0 means identical.",
        "",
        True,
    ),
    "lpips_in_loss": Score("LPIPS was in the loss", "The tokenizer was trained on it, so this score flatters it."),
    "outcomes_chosen_on_held_out": Score(
        "Outcomes were tuned here", "These episodes chose whether outcomes are read from the frames or from the state."
    ),
    "latent_mse": Score("Latent error", "The squared error of the predicted latents.", "", True),
    "loss": Score("Loss", "What training minimises, on held-out clips.", "", True),
    "state_mse": Score("State error", "The squared error of the predicted state, in standard deviations.", "", True),
    "reward_mse": Score("Reward error", "The squared error of the predicted reward, in standard deviations.", "", True),
    "end_brier": Score("End error", "The squared error of the chance that the episode ends.", "", True),
    "success_brier": Score("Success error", "The squared error of the chance that the task is done.", "", True),
    "whole": Score("Objects stay whole", "Episodes that end with a whole block and a whole disc.", "%"),
    "block_iou": Score("Block overlap", "The block's intersection with the true one, over their union."),
    "disc_error_px": Score("Disc error", "Its median distance from the true disc, in a 512 px arena.", "px", True),
    "success": Score("Goals reached", "The share of held-out goals that plans reach within their budget.", "%"),
    "success_hard": Score("Hard goals reached", "The same for goals that heading straight does not reach.", "%"),
    "action_accuracy": Score("Action accuracy", "How often a clip's true actions cost less than another's.", "%"),
    "probe_r2": Score("State in the embedding", "The share of the state's variance that a linear probe finds.", "%"),
    "plan_seconds": Score("Seconds a plan", "The time to find one plan.", "", True),
    "episodes": Score("Goals", "How many were tried."),
    "error_px": Score("Position error", "The mean distance of generated objects from the true ones.", "px", True),
    "last_error_px": Score("Last position error", "The same distance, in the last frame alone.", "px", True),
    "pass_through": Score("Passing through", "Objects whose centre crosses a wall or enters another shape.", "%", True),
    "pass_through_truth": Score("The truth's passing through", "How often the simulator itself lets that happen.", "%"),
    "router_cv": Score("Experts' imbalance", "The spread of their loads over the mean; 0 is even.", "", True),
    "least_expert_share": Score("Least used expert", "Its share of its layer's load.", "%"),
}
BASELINE_NAMES = {
    "mean_image": "the mean image",
    "mean": "the training mean",
    "downsampled": "plain downsampling",
    "copy": "copying the last frame",
    "copy_codec": "copying through the codec",
    "nearest": "the nearest training frame",
    "shuffled_actions": "shuffled actions",
    "linear": "constant velocity",
    "ballistic": "velocity and gravity",
    "random": "random actions",
    "no_trm": "plans without the reachability metric",
    "untrained": "an untrained encoder",
    "chance": "chance",
}
BASELINE_MEANINGS = {
    "mean_image": "Always predicting the average training frame.",
    "mean": "Always predicting the average over the training episodes.",
    "downsampled": "The frame shrunk to as many numbers as its latents, and enlarged again.",
    "copy": "Predicting that nothing moves: the last frame that the model saw is repeated.",
    "copy_codec": "The last frame, encoded, decoded and warped as the model's predictions are.",
    "nearest": "What memorising the data would show: the training frame with the nearest actions or pixels. For PSNR, "
    "it is a weighted mean of the ten nearest, which scores higher.",
    "shuffled_actions": "The same model, given another clip's actions. A tie means that it ignores actions.",
    "linear": "Every object keeps its velocity.",
    "ballistic": "Every object falls freely, and nothing collides.",
    "random": "Random actions, with the same goals and budget.",
    "no_trm": "The same planner, with the distance alone as its cost.",
    "untrained": "The same probe, on an encoder with random weights.",
    "chance": "Choosing between the true actions and the others by a coin toss.",
}
PLACES = {
    "rollout": "over a long rollout",
    "moving": "on what moves",
    "undamped": "without blending toward the first frame",
    "long": "over a long rollout",
    "unseen": "on unseen kinds",
    "replay": "after a whole replay",
    "keys": "after 20 s of steering",
    "dataset": "on",
    "domain": "on",
    "view": "in camera",
    "type": "in scenes of",
}


def model_of(kind: str) -> Model:
    return MODELS.get(kind) or Model(kind or "Unknown model", "A model of your own.", (), {})


def split_baseline(key: str) -> tuple[str, str]:
    """psnr_copy → psnr and copy. A key that is no baseline has an empty second part."""
    endings = sorted((ending for ending in BASELINES if key.endswith(f"_{ending}")), key=len)
    return (key.removesuffix(f"_{endings[-1]}"), endings[-1]) if endings else (key, "")


def score_of(key: str) -> Score:
    """A key is a score's name, perhaps with a place before it and a baseline after it."""
    place, _, name = key.rpartition("/")
    first, _, rest = place.partition("/")
    if first == "cost":
        return Score(
            f"Plans' cost: {name}", "A part of what the planner minimises, in the plans that it chose.", "", True
        )
    if first == "interval":
        name, _, end = name.rpartition("_")
        return replace(score_of(name), title=f"{score_of(name).title}, {end} end", meaning="Of its 95% interval.")
    name, ending = split_baseline(name)
    if name.endswith("_codec") and name.removesuffix("_codec") in SCORES:
        score = SCORES[name.removesuffix("_codec")]
        score = replace(
            score, title="The codec's ceiling", meaning="The score of the true latents, decoded and warped."
        )
    else:
        is_error = any(word in name for word in ("error", "mse", "loss"))
        score = SCORES.get(name) or Score(name, "A score of this script's own.", "", is_error)
    if first == "unseen":
        rest = PLACES.get(rest, rest)
    title = f"{score.title} {PLACES.get(first, first)} {rest}".strip()
    return replace(score, title=f"{title}, for {BASELINE_NAMES[ending]}" if ending else title)
