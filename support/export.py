"""An `svd` world model in the form that Ctrl-World's own scripts load, with `load_state_dict` and no spare key."""

from argparse import Namespace
from typing import Any

from torch import Tensor

from support.codecs import Codec, VaeCodec, whole_model
from support.errors import InputError, import_extra
from support.logs import say
from support.text import TextEncoder


def frozen_parts(codec: Codec, args: Namespace) -> dict[str, Any]:
    """Their model holds these too. Each is a module, or the reason why there is none."""
    parts: dict[str, Any] = {
        "vae": codec.model if isinstance(codec, VaeCodec) else "the codec is not a VAE",
        "image_encoder": "there is no --svd_model_path",
        "text_encoder": "there is no --text_encoder",
    }
    if args.text_encoder:
        parts["text_encoder"] = TextEncoder(args.text_encoder, codec.device).model
    if args.svd_model_path:
        kind = import_extra("transformers").CLIPVisionModelWithProjection
        try:
            parts["image_encoder"] = whole_model(kind, args.svd_model_path, "image_encoder", "--svd_model_path")
        except InputError as error:
            parts["image_encoder"] = str(error)
    return parts


def published_form(weights: dict[str, Tensor], embodiment_ids: list[int], codec: Codec, args: Namespace) -> Any:
    """They know no embodiments. One robot's vector is added to every action's, so it moves into that layer's bias."""
    weights = {name: tensor.cpu() for name, tensor in weights.items()}
    if len(embodiment_ids) == 1:
        bias = "action_encoder.action_encode.4.bias"
        weights[bias] = weights[bias] + weights.pop("embodiment_embed.weight")[embodiment_ids[0]]
    problems = [f"it has {name}" for name in weights if not name.startswith(("unet.", "action_encoder."))]
    for name, part in frozen_parts(codec, args).items():
        if isinstance(part, str):
            problems.append(f"it lacks {name}, as {part}")
        else:
            weights |= {key: tensor.cpu() for key, tensor in part.state_dict(prefix=f"{name}.").items()}
    if problems:
        say(f"WARNING: Ctrl-World's scripts will need strict=False for this export: {'; '.join(problems)}")
    return weights
