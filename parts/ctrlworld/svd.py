"""Stable Video Diffusion's UNet as the published Ctrl-World has it, and the form that its own scripts load."""

from argparse import Namespace
from typing import Any

from einops import rearrange
from torch import nn

from parts.ctrlworld.conditioning import Shape
from support.errors import InputError, import_extra, require
from support.frozen import codecs
from support.frozen.codecs import Codec, VaeCodec, whole_model
from support.frozen.text import TextEncoder
from support.logger import say


def own_frame_only(module: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """diffusers hands every frame all the frames' vectors, (B × T, T, D). Each is to get its own, (B × T, 1, D)."""
    vectors = named["encoder_hidden_states"]
    frames = vectors.shape[1]
    own = rearrange(vectors[::frames], "b t d -> (b t) 1 d")
    return inputs, named | {"encoder_hidden_states": own}


def layout(args: Namespace, channels: int) -> dict[str, Any]:
    """SVD's UNet at any size. --d_model 320 --depth 4 --n_heads 5 is the published one."""
    growth = [2 ** min(level, 2) for level in range(args.depth)]
    kinds = ["CrossAttn"] * args.depth
    if args.depth > 1:
        kinds[-1] = ""  # the deepest level has no attention
    return {
        "in_channels": 2 * channels,
        "out_channels": channels,
        "down_block_types": [f"{kind}DownBlockSpatioTemporal" for kind in kinds],
        "up_block_types": [f"{kind}UpBlockSpatioTemporal" for kind in reversed(kinds)],
        "block_out_channels": [args.d_model * factor for factor in growth],
        "num_attention_heads": [args.n_heads * factor for factor in growth],
    }


def open_unet(args: Namespace, shape: Shape, pretrained: bool) -> Any:
    """Its configuration goes into `shape`."""
    unet_class = import_extra("diffusers").UNetSpatioTemporalConditionModel
    channels, h, w = shape["latent"]
    if pretrained:
        unet = codecs.whole_model(unet_class, args.svd_model_path, "unet", "--svd_model_path")
    else:
        unet = unet_class.from_config(shape.get("unet") or layout(args, channels))
    shape["unet"] = {key: value for key, value in unet.config.items() if not key.startswith("_")}
    theirs = unet.config.out_channels
    require(theirs == channels, f"the UNet makes latents of {theirs} channels, and the codec's have {channels}")
    multiple = 2 ** (len(unet.down_blocks) - 1)
    divides = h * shape["views"] % multiple == 0 and w % multiple == 0
    require(divides, f"the UNet needs latents of {multiple} × n, not {h} × {w}")

    for module in unet.modules():
        if type(module).__name__ == "TransformerSpatioTemporalModel":
            module.register_forward_pre_hook(own_frame_only, with_kwargs=True)
    if args.grad_checkpoint:
        unet.enable_gradient_checkpointing()
    return unet.train()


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


def published_form(model: nn.Module, embodiments: dict[str, Any], codec: Codec, args: Namespace) -> Any:
    """They know no embodiments. One robot's vector is added to every action's, so it moves into that layer's bias."""
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items() if not name.startswith("dynamics.")}
    embodiment_ids = [embodiment["id"] for embodiment in embodiments.values()]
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
