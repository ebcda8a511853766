import dataclasses
import json
from argparse import Namespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import SHARED, real_data, rows, run, summary

import train_moe
from model import IGNORE, fused_cross_entropy
from optim import MuonAdamW
from parts.moe.evaluation import baselines
from parts.moe.sequences import NumericEncoding, TextEncoding
from sources import open_source
from sources.formats.scenes import parse_scene
from sources.worlds.physics import KINDS, make_scene
from tools.bench.worker import peak_megabytes
from train_moe import Experts, PhysicsLM

ARGS = train_moe.parse_args(["--d_model=32", "--d_expert=48"])


def random_model():
    model = PhysicsLM(ARGS, numeric=True).eval()
    for layer in model.layers:
        torch.nn.init.normal_(layer.attention.out.weight, std=0.3)
    return model


def swiglu(x, fc_in, fc_out):
    value, gate = (x @ fc_in.T).chunk(2, -1)
    return (value * F.silu(gate)) @ fc_out.T


@pytest.mark.parametrize("tokens", [7, 600])  # through grouped_mm, and through the padded route where there is one
def test_the_expert_layer_equals_a_plain_loop_in_value_and_gradients(tokens):
    layer = Experts(ARGS)
    x = torch.randn(tokens, 32, requires_grad=True)
    layer.bias.copy_(torch.tensor([0.02, -10, 0, 0.01]))  # expert 1 gets no token
    scores = (x @ layer.router.T).sigmoid()
    chosen = F.one_hot((scores + layer.bias).topk(2).indices, 4).sum(1) * scores
    expected = layer.shared(x)
    for expert in range(4):
        expected = expected + (chosen / chosen.sum(1, True))[:, expert, None] * swiglu(
            x, layer.fc_in[expert], layer.fc_out[expert]
        )
    results = [(y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])) for y in (layer(x)[0], expected)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_the_expert_layer_equals_transformers_deepseek_v3():
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Config, DeepseekV3MoE

    sizes = {"hidden_size": 32, "moe_intermediate_size": 48, "n_routed_experts": 4, "num_experts_per_tok": 2}
    theirs = DeepseekV3MoE(DeepseekV3Config(**sizes, n_group=1, topk_group=1, routed_scaling_factor=1.0))
    layer = Experts(ARGS)
    x = torch.randn(300, 32)
    layer.bias.normal_(std=0.02)
    value, gate = layer.shared.fc_in.weight.chunk(2)
    weights = {"gate.weight": layer.router, "gate.e_score_correction_bias": layer.bias}
    weights |= {"experts.gate_up_proj": layer.fc_in.roll(48, 1), "experts.down_proj": layer.fc_out}
    weights |= {
        f"shared_experts.{k}_proj.weight": v
        for k, v in (("gate", gate), ("up", value), ("down", layer.shared.fc_out.weight))
    }
    theirs.load_state_dict(weights)
    torch.testing.assert_close(layer(x)[0], theirs(x[None])[0], atol=1e-5, rtol=0)


def test_no_output_depends_on_a_later_token_or_on_the_batch():
    model = random_model()
    ids = torch.randint(400, (16, 24))
    values = torch.randn(16, 24, 16)
    whole = model.hidden(ids, values)[0]
    torch.testing.assert_close(model.hidden(ids[:, :9], values[:, :9])[0], whole[:, :9], atol=1e-4, rtol=0)
    torch.testing.assert_close(model.hidden(ids[3:4], values[3:4])[0], whole[3:4], atol=1e-4, rtol=0)
    ids[:, 0] += 100
    assert not torch.allclose(model.hidden(ids, values)[0][:, 5], whole[:, 5], atol=1e-3)


@pytest.mark.parametrize("chunk", [7, 300, 0])
def test_fused_cross_entropy_equals_the_plain_one(chunk):
    inputs = [torch.randn(n, 32, requires_grad=True) for n in (700, 90)]
    targets = torch.randint(90, (700,))
    targets[::3] = IGNORE
    plain = F.cross_entropy(inputs[0] @ inputs[1].T, targets, reduction="sum")
    results = [(y, *torch.autograd.grad(y * 8, inputs)) for y in (fused_cross_entropy(*inputs, targets, chunk), plain)]
    torch.testing.assert_close(*results, atol=2e-3, rtol=1e-4)


def test_fused_cross_entropy_never_holds_all_the_logits(tmp_path):
    inputs = [torch.randn(n, 8, requires_grad=True) for n in (2000, 2000)]
    targets = torch.randint(2000, (2000,))
    bench = Namespace(device="cpu", out=tmp_path)
    assert 0 < peak_megabytes(lambda: fused_cross_entropy(*inputs, targets, 100).backward(), bench) < 16 / 3


def test_cached_generation_equals_uncached():
    model = random_model()
    encoding = NumericEncoding()
    scenes = [make_scene(seed) for seed in (0, 2, 6)]  # prompts of different lengths
    for scene, cached in zip(scenes, train_moe.generate(model, encoding, scenes, 4, 128)):
        frames = [scene.states[-1]]
        writer = encoding.write(scene, frames, 4, 128)
        read = [next(writer)]
        while read[-1]:
            ids, values = (torch.tensor(np.concatenate(part))[None] for part in zip(*read))
            logits = model.hidden(ids, values)[0][:, -1] @ model.embed.weight.T
            read.append(train_moe.send(writer, encoding.choose(logits).item()))
        assert np.array_equal(cached, frames[1:])


def test_every_stacked_expert_gets_muon():
    model = random_model()
    groups = MuonAdamW(model, ARGS, train_moe.NOT_HIDDEN).param_groups
    muon = {id(p) for group in groups if group["muon"] for p in group["params"]}
    assert len(model.experts) == 2
    assert id(model.embed.weight) not in muon
    assert all({id(e.fc_in), id(e.fc_out)} <= muon and id(e.router) not in muon for e in model.experts)


def test_the_full_preset_has_the_references_parameter_counts():
    args = train_moe.parse_args(["--preset=full"])
    with torch.device("meta"):
        model = PhysicsLM(args, numeric=True)
    assert sum(p.numel() for p in model.parameters()) == pytest.approx(246.2e6, rel=0.003)
    assert model.active_parameters() == pytest.approx(92.8e6, rel=0.003)
    assert args.max_steps == 305_176  # 2.5e9 tokens


def replay(encoding, scene, count):
    """Decode a scene's own tokens. Returns the frames, and the values that the model would have read."""
    ids, values, first = encoding.encode(scene, scene.states[: count + 1])
    frames = [scene.states[0]]
    writer = encoding.write(scene, frames, count, 10**6)
    read = [next(writer)] + [train_moe.send(writer, token) for token in ids[first:].tolist()]
    assert read.pop() is None
    assert np.array_equal(np.concatenate([part[0] for part in read]), ids[:-1])
    return np.array(frames), np.concatenate([part[1] for part in read]), values


@pytest.mark.parametrize("seed", range(len(KINDS)))
def test_numeric_tokens_round_trip_and_carry_nothing_from_the_future(seed):
    scene = make_scene(seed)
    encoding = NumericEncoding()
    decoded = replay(encoding, scene, 40)[0]
    changes = [np.diff(states[:41, :, 2:4], axis=0) for states in (decoded, scene.states)]
    np.testing.assert_allclose(*changes, rtol=0.02, atol=0.05)
    assert np.linalg.norm(decoded[:16, :, :2] - scene.states[:16, :, :2], axis=-1).mean() < 1
    _, written, taught = replay(encoding, dataclasses.replace(scene, states=decoded), 40)
    np.testing.assert_allclose(written, taught, atol=1e-5)


def test_text_round_trips():
    scenes = [make_scene(seed) for seed in range(10)]
    decoded = replay(TextEncoding(TextEncoding.train(scenes, 512)), scenes[5], 10)[0]
    np.testing.assert_allclose(decoded, scenes[5].states[:11], atol=0.051)


def test_the_ballistic_baseline_is_exact_in_free_flight():
    scene = make_scene(0)
    guess = baselines(dataclasses.replace(scene, states=scene.states[:1]), 10)["_ballistic"]
    np.testing.assert_allclose(guess, scene.states[1:11, :, :2], atol=1e-2)


def test_an_fp16_overflow_skips_the_step_halves_the_scale_and_recovers(train, tmp_path):
    overflow = """
import itertools, torch
backward = torch.Tensor.backward
calls = itertools.count()
def overflowing(loss):
    if next(calls) == 2:
        loss.register_hook(lambda grad: grad * 1e9)
    backward(loss)
torch.Tensor.backward = overflowing
"""
    train("moe", tmp_path, "--precision=fp16", "--max_steps=12", prelude=overflow)
    logged = rows(tmp_path)[:12]
    assert [row["skipped"] for row in logged] == [0, 0, 1] + [0] * 9
    assert [row["loss_scale"] for row in logged[:4]] == [2**14, 2**14, 2**13, 2**13]
    assert all(tensor.isfinite().all() for tensor in torch.load(tmp_path / "latest.pt")["model"].values())
    assert logged[-1]["loss"] < logged[0]["loss"]


@pytest.mark.parametrize("encoding, steps", [("relative", 80), ("numeric", 250)])
def test_a_short_run_learns_gravity_and_keeps_every_expert(train, tmp_path, encoding, steps):
    train(
        "moe",
        tmp_path,
        f"--tokenizer={encoding}",
        "--data=world:physics:300",
        f"--max_steps={steps}",
        "--batch_size=16",
        "--horizon=8",
        "--eval_batches=4",
    )
    result = summary(tmp_path)
    assert result["eval"]["error_px"] < result["eval"]["error_px_linear"]
    assert result["eval"]["least_expert_share"] > 0.1
    assert result["eval"]["long/pass_through_truth"] < result["eval"]["long/pass_through_ballistic"]
    assert 0.7 < result["tokens_seen"] / (steps * 16 * 48) <= 1
    assert result["best_loss"] == result["eval"]["loss"]
    assert "unseen/error_px_ballistic" in result["eval"]


def test_the_references_command_line_trains_on_text(train, tmp_path):
    (tmp_path / "t.json").write_text(TextEncoding.train([make_scene(seed) for seed in range(10)], 400))
    words = """vocab=512 seq_len=400 batch_size=1 grad_accum=2 peak_lr=6e-4 min_lr=3e-5 warmup=1 token_budget=1.6e3
        max_steps=0 eval_every=0 eval_batches=1 ckpt_every=1 shuffle_buffer=9 nan_cap=5 max_wall_hours=1 smoke=true
        resume=auto data_seed=3 horizon=1"""
    for name, tokenizer in (("a", tmp_path / "t.json"), ("b", "bpe")):
        done = train("moe", tmp_path / name, "--tokenizer", tokenizer, *(f"--{word}" for word in words.split()))
        assert summary(tmp_path / name)["step"] == 2
        assert "too large for the context" in done.text


@real_data
def test_every_real_scene_is_continued(train, tmp_path):
    train("moe", tmp_path)
    run("train_moe.py", "--eval_only", "--out", tmp_path, "--prompt_frames=1", "--prompt", SHARED / "physics")
    assert len(list(tmp_path.glob("eval/samples/*.jsonl"))) == 31


@real_data
def test_every_real_scene_is_read_and_continued_or_told_its_context(train, tmp_path):
    source = open_source(str(SHARED / "physics"))
    assert sum(not isinstance(scene, str) for index in range(31) for scene in source.scenes(index)) == 31
    train("moe", tmp_path, "--tokenizer=numeric")
    words = ["--eval_only", "--out", tmp_path, "--prompt_frames=3", "--prompt"]
    done = run("train_moe.py", *words, SHARED / "physics")
    written = sorted((tmp_path / "eval/samples").glob("*.jsonl"))
    assert len(written) + done.text.count("needs --seq_len") == 31
    assert len(written) == len(list(tmp_path.glob("eval/*/*.mp4"))) > 10
    with open(tmp_path / "eval/samples/pong.jsonl", "rb") as file:
        assert parse_scene(file, "")[0].states.shape == (7, 3, 6)
    big = SHARED / "physics/examples/breakout.jsonl"
    run("train_moe.py", *words, big, status=2).refused("needs --seq_len 235")
    run("train_moe.py", *words, big, "--seq_len=235")
    assert json.loads((tmp_path / "eval/samples/breakout.jsonl").read_text().splitlines()[-1])["frame"] == 7
