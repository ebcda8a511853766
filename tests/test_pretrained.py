"""The real diffusers and transformers classes, at tiny random sizes, loaded from folders as a user's would be."""

import json
from argparse import Namespace

import av
import numpy as np
import pytest
import torch
from helpers import download, lerobot_v2, run, summary

import train_ctrlworld
from model import mlp
from parts.ctrlworld import svd
from parts.ctrlworld.drawing import decode_views
from support.errors import InputError
from support.frozen.codecs import lead_in, load_codec
from support.frozen.text import TextEncoder, identity_of
from train_ctrlworld import SVD, WorldModel

SHAPE = {"views": 1, "latent": [4, 8, 8], "latent_scale": 0.18215, "action_dim": 7, "text_width": 512, "embodiments": 1}


def save_vae(kind, folder):
    import diffusers

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "block_out_channels": [32] * 3, "layers_per_block": 1}
    if kind == "svd":
        vae = diffusers.AutoencoderKLTemporalDecoder(**blocks)
    elif kind == "image":
        vae = diffusers.AutoencoderKL(up_block_types=["UpDecoderBlock2D"] * 3, shift_factor=0.1, **blocks)
    else:
        vae = diffusers.AutoencoderKLWan(4, z_dim=4, num_res_blocks=1, latents_mean=[0.1] * 4, latents_std=[2.0] * 4)
    vae.save_pretrained(folder / "vae")
    return vae.eval()


def save_text_encoder(kind, folder):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<unk>": 1, "push": 2, "left": 3}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", unk_token="<unk>")
    if kind == "clip":  # both towers in one folder, as OpenAI's are
        tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.CLIPConfig(text_config=tower | {"vocab_size": 4}, vision_config=tower, projection_dim=8)
        transformers.CLIPModel(config).save_pretrained(folder)
        return tokenizer.save_pretrained(folder)
    model = transformers.T5EncoderModel if kind == "t5" else transformers.UMT5EncoderModel
    config = model.config_class(vocab_size=4, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    model(config).save_pretrained(folder / "text_encoder")
    tokenizer.save_pretrained(folder / "tokenizer")


@pytest.mark.parametrize("vae, encoder, frames", [("svd", "clip", 5), ("image", "t5", 5), ("wan", "umt5", 17)])
def test_each_frozen_model_runs_from_cache_step_to_video(train, tmp_path, vae, encoder, frames):
    save_vae(vae, tmp_path / "v")
    save_text_encoder(encoder, tmp_path / "t")
    source = lerobot_v2(tmp_path / "d", episodes=2, length=40)
    frozen = ["--vae", tmp_path / "v", "--text_encoder", tmp_path / "t", "--height=16", "--width=16"]
    for step in ("latents", "text"):
        run("data.py", step, source, *frozen, "--cache", tmp_path / "c")
    words = ["--data", source, "--cache", tmp_path / "c", "--num_frames=3", "--batch_size=1", "--max_steps=2"]
    done = train("ctrlworld", tmp_path / "w", *frozen, *words, ranks=2 if encoder == "t5" else 1)
    assert done.text.count("caching") == 1  # the held-out frames alone
    with av.open(str(tmp_path / "w/samples/rollout_0000002.mp4")) as file:
        assert file.streams.video[0].frames == frames
    world = WorldModel.load(tmp_path / "w/best.pt")
    world.reset(np.zeros((1, 1, 3, 16, 16), np.uint8), "push left")
    assert world.step(np.zeros((1, 8, 2))).shape == (1, 4, 1, 3, 16, 16)  # one frame for two actions, with any VAE
    save_vae(vae, tmp_path / "v")
    with pytest.raises(InputError, match="the codec was"):
        WorldModel.load(tmp_path / "w/best.pt")


def test_wan_latents_are_those_of_the_whole_episode_and_get_the_actions_of_their_four_frames(tmp_path, cached):
    vae = save_vae("wan", tmp_path)
    codec = load_codec(str(tmp_path), (16, 16), torch.device("cpu"))
    latents = cached(lerobot_v2(tmp_path / "d", 2, 47, 1), (16, 16), codec=codec)
    assert latents.frames(0).shape == (12, 1, 4, 2, 2)
    assert latents.actions(0)[3, :, 0].tolist() == [8, 9, 10, 11]
    frames = torch.randint(256, (4 * (3 * codec.reach + 5) + 2, 1, 3, 8, 8), dtype=torch.uint8)
    blocks = list(codec.encode_stream(iter(frames.numpy())))
    with torch.no_grad():
        whole = vae.encode(frames[:-1].permute(1, 2, 0, 3, 4) / 127.5 - 1).latent_dist.mode()
    assert len(blocks) == 2
    expected = (whole.permute(2, 0, 1, 3, 4) - 0.1) / 2
    torch.testing.assert_close(torch.tensor(np.concatenate(blocks)).float(), expected, atol=2e-3, rtol=0)


def test_wan_decodes_from_an_episodes_first_latent_on(train, tmp_path):
    save_vae("wan", tmp_path / "v")
    words = ["--vae", tmp_path / "v", "--height=16", "--width=16", "--num_frames=3", "--batch_size=1", "--max_steps=1"]
    train("ctrlworld", tmp_path / "w", *words, "--data", lerobot_v2(tmp_path / "d", 2, 40), "--no_sample_video")
    world = WorldModel.load(tmp_path / "w/best.pt")
    start = np.random.default_rng(0).integers(256, size=(1, 1, 3, 16, 16), dtype=np.uint8)
    world.reset(start)
    at_once = world.step(np.ones((1, 32, 2)))
    world.reset(start)
    in_turn = torch.cat([world.step(np.ones((1, 8, 2))) for _ in range(4)], 1)
    assert (at_once.int() - in_turn.int()).abs().max() <= 1

    latents = torch.randn(1, 6, 1, 4, 2, 2)
    whole = world.trained.codec.decode(latents[:, :, 0])
    later = decode_views(world.trained.codec, [latents[0, lead_in(4)]], latents[:, 4:])
    torch.testing.assert_close(later[:, :, 0], whole[:, 13:])
    assert lead_in(30) == [0, *range(22, 30)]


def test_a_frozen_model_that_lacks_weights_is_refused(tmp_path):
    import transformers

    save_text_encoder("clip", tmp_path)
    transformers.CLIPTextModel.from_pretrained(tmp_path).save_pretrained(tmp_path)  # as Stable Diffusion's is
    with pytest.raises(InputError, match="no weights for text_projection.weight"):
        TextEncoder(str(tmp_path), torch.device("cpu"))
    vae = save_vae("image", tmp_path)
    del vae.decoder.conv_out
    vae.save_pretrained(tmp_path / "vae")
    with pytest.raises(InputError, match="no weights for decoder.conv_out"):
        load_codec(str(tmp_path), (16, 16), torch.device("cpu"))


def test_decoding_never_mixes_two_views(tmp_path):
    save_vae("svd", tmp_path)
    codec = load_codec(str(tmp_path), (16, 16), torch.device("cpu"))
    latents = torch.randn(2, 3, 4, 4, 4)
    assert torch.equal(codec.decode(latents)[:1], codec.decode(latents[:1]))


def test_t5_small_with_its_real_weights(train, tmp_path):
    train("ctrlworld", tmp_path, "--text_encoder", download("google-t5/t5-small"))
    assert (tmp_path / "samples/rollout_0000006.mp4").exists()
    texts = ["push the block to the left", "shove the block leftward", "the weather in Paris is mild"]
    a, b, c = torch.tensor(WorldModel.load(tmp_path / "best.pt").trained.text(texts))
    assert torch.cosine_similarity(a, b, 0) > torch.cosine_similarity(a, c, 0)


def svd_flags(*words):
    return train_ctrlworld.parse_args(["--backbone=svd", *words])


def test_svd_has_the_published_parameter_count():
    args = svd_flags("--d_model=320", "--depth=4", "--n_heads=5")
    with torch.device("meta"):
        assert sum(p.numel() for p in SVD(args, dict(SHAPE), False).unet.parameters()) == 1_524_623_082


@pytest.mark.parametrize("recompute", ["false", "true"])
def test_each_frames_spatial_attention_gets_that_frames_action(recompute):
    model = SVD(svd_flags("--d_model=32", "--depth=2", "--grad_checkpoint", recompute), dict(SHAPE), False)
    seen = []
    for name, module in model.named_modules():
        if name.endswith(".transformer_blocks.0.attn2.to_k"):
            module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    batch = {"actions": torch.randn(2, 4, 1, 7), "text": torch.randn(2, 512), "embodiment": torch.zeros(2).long()}
    latents = torch.randn(2, 4, 1, 4, 8, 8)
    model(latents[:, 1:], torch.ones(2), latents[:, :1], latents[:, 1:2], batch | {"keep": torch.ones(2)})
    expected = model.action_encoder["action_encode"](batch["actions"]) + batch["text"].repeat(1, 2)[:, None, None]
    assert len(seen) > 3
    for vectors in seen:
        torch.testing.assert_close(vectors, expected.flatten(0, 1))


def test_published_checkpoints_go_in_and_out(tmp_path):
    import transformers
    from diffusers import UNetSpatioTemporalConditionModel as UNet

    unet = UNet(**svd.layout(Namespace(depth=2, d_model=32, n_heads=1), 4), cross_attention_dim=16, layers_per_block=1)
    unet.save_pretrained(tmp_path / "svd/unet")
    vae = save_vae("svd", tmp_path / "svd")
    save_text_encoder("clip", tmp_path / "clip")
    config = transformers.CLIPConfig.from_pretrained(tmp_path / "clip")
    image_encoder = transformers.CLIPVisionModelWithProjection(config.vision_config)
    image_encoder.save_pretrained(tmp_path / "svd/image_encoder")
    published = {name: weight + 0.01 for name, weight in unet.state_dict(prefix="unet.").items()}
    for layer, inputs in ((0, 2), (2, 16), (4, 16)):
        published |= torch.nn.Linear(inputs, 16).state_dict(prefix=f"action_encoder.action_encode.{layer}.")
    robots = torch.randn(16, 16)
    torch.save(published | {"vae.frozen": torch.ones(1), "embodiment_embed.weight": robots}, tmp_path / "theirs.pt")
    (tmp_path / "stat.json").write_text(json.dumps({"state_01": [-3, -4], "state_99": [5, 6]}))
    words = [
        "--svd_model_path=svd",
        "--clip_model_path=clip",
        "--init=theirs.pt",
        "--height=16",
        "--width=16",
        "--smoke",
    ]
    words += ["--data", lerobot_v2(tmp_path / "d", 2), "--batch_size=1", "--video_num_chunks=1"]
    run("train_ctrlworld.py", *words, "--lr=0", "--export=ours.pt", "--action_stats=stat.json", cwd=tmp_path)
    ours = torch.load(tmp_path / "ours.pt", weights_only=True)
    published["action_encoder.action_encode.4.bias"] += robots[0]
    torch.testing.assert_close({name: ours[name] for name in published}, published, atol=0, rtol=0)
    config.text_config.projection_dim = config.projection_dim
    theirs = {  # the parts of Ctrl-World's own model
        "unet": unet,
        "vae": vae,
        "image_encoder": image_encoder,
        "text_encoder": transformers.CLIPTextModelWithProjection(config.text_config),
        "action_encoder": torch.nn.ModuleDict({"action_encode": mlp(2, 16, 16, 16)}),
    }
    torch.nn.ModuleDict(theirs).load_state_dict(ours, strict=True)
    world = WorldModel.load(tmp_path / "out/ctrlworld-smoke/best.pt")
    assert (
        world.trained.args.num_history,
        world.trained.args.guidance,
        [e["low"] for e in world.trained.embodiments.values()],
    ) == (
        6,
        2,
        [[-3, -4]],
    )
    assert (world.trained.args.fit, world.trained.args.beta2) == ("stretch", 0.999)
    world.reset(np.zeros((1, 1, 3, 16, 16), np.uint8), "push", pose=np.zeros((1, 2)))
    assert world.step(np.zeros((1, 4, 2))).shape == (1, 2, 1, 3, 16, 16)
    done = run("train_ctrlworld.py", *words, "--out=two", "--no_sample_video", cwd=tmp_path, ranks=2)
    assert "hold no action statistics" in done.text
    assert summary(tmp_path / "two")["status"] == "done"


def test_a_folder_of_the_wrong_kind_is_refused(train, tmp_path):
    (tmp_path / "empty").mkdir()
    train("ctrlworld", tmp_path / "w", "--vae", tmp_path / "empty", status=2).refused("cannot be loaded")
    train("ctrlworld", tmp_path / "w", "--text_encoder", tmp_path / "absent", status=2).refused("does not exist")
    gone = "import sys; sys.modules['diffusers'] = None"
    train("ctrlworld", tmp_path / "w", "--vae", tmp_path / "empty", prelude=gone, status=2).refused("pip install")


def test_a_text_encoders_identity_is_in_its_weights_and_words_and_not_in_how_they_were_loaded(tmp_path):
    save_text_encoder("t5", tmp_path)
    encoder = TextEncoder(str(tmp_path), torch.device("cpu"))
    words = encoder.tokenizer.get_vocab()
    weights = [*encoder.model.state_dict().values()][::-1]  # under other names, with the tied ones twice
    loaded_otherwise = torch.nn.ParameterList([weight.bfloat16() for weight in weights])
    loaded_otherwise.register_buffer("position_ids", torch.arange(9))
    assert identity_of(loaded_otherwise, words | {"<extra_id_0>": 4}) == encoder.identity
    assert identity_of(loaded_otherwise, words | {"push": 3, "left": 2}) != encoder.identity
    loaded_otherwise[3].data[0] += 0.1
    assert identity_of(loaded_otherwise, words) != encoder.identity


def test_a_run_that_stored_the_earlier_identity_of_a_text_encoder_opens_and_keeps_its_cache(train, tmp_path):
    """That identity is made as it was under transformers 4, which loaded these bfloat16 files in float32."""
    save_text_encoder("t5", tmp_path / "t")
    TextEncoder(str(tmp_path / "t"), torch.device("cpu")).model.bfloat16().save_pretrained(tmp_path / "t/text_encoder")
    earlier = """
from support.frozen import codecs, text
text.identity_of = lambda model, words: "T5EncoderModel " + codecs.weights_digest(model.float(), sorted(words.items()))
"""
    words = ["--text_encoder", tmp_path / "t", "--no_sample_video"]
    train("ctrlworld", tmp_path / "w", *words, "--max_steps=1", prelude=earlier)
    assert "caching" not in train("ctrlworld", tmp_path / "w", *words, "--max_steps=2").text
    assert WorldModel.load(tmp_path / "w").trained.text.identity.startswith("T5EncoderModel")
    save_text_encoder("t5", tmp_path / "other")
    with pytest.raises(InputError, match="the text encoder was"):
        WorldModel.load(tmp_path / "w", text_encoder=str(tmp_path / "other"))
