"""The other side of each benchmark, each in its peer's own environment and at its quickest documented settings."""

import os
import shutil
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from support import ranks
from tools.bench import worker
from tools.bench.worker import Case


def named(package: str) -> dict[str, Any]:
    return {"version": f"{package} {version(package)}"}


def adamw_step(model: nn.Module, loss: Callable[[], Tensor], units: int, bench: Namespace) -> Callable[[], int]:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def work() -> int:
        with worker.autocast(bench):
            total = loss()
        total.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return units

    return work


def tokenizer_step(bench: Namespace) -> Case:
    """Without the flow decoder, attention pools, value residuals, soft clamp and extra losses, which ours lacks.

    It still has a layer more, so its MLPs are narrowed until it has no more FLOPs than ours.
    """
    from dreamer4 import dreamer4

    args = Namespace(**bench.flags)
    transformer = dreamer4.AxialSpaceTimeTransformer
    plain = {"use_attn_pool": False, "value_residual": False, "attn_softclamp_value": None}

    def build(hidden: int) -> nn.Module:
        mlp_ratio = (hidden + 0.5) * 3 / 2 / args.d_model  # it takes two thirds of ratio × width, and rounds down

        def plain_transformer(**settings: Any) -> nn.Module:  # VideoTokenizer does not pass these on
            return transformer(**settings | plain | {"ff_kwargs": {"expansion_factor": mlp_ratio}})

        with mock.patch.object(dreamer4, "AxialSpaceTimeTransformer", plain_transformer):
            return dreamer4.VideoTokenizer(
                dim=args.d_model,
                dim_latent=args.d_bottleneck,
                patch_size=args.patch,
                image_height=args.height,
                image_width=args.width,
                num_latent_tokens=args.n_latents,
                encoder_depth=args.depth,
                decoder_depth=args.depth,
                time_block_every=args.time_every,
                attn_heads=args.n_heads,
                attn_dim_head=args.d_model // args.n_heads,
                decoder_flow_steps=0,
                lpips_loss_weight=0.0,
            ).to(bench.device)

    clips = torch.rand(args.batch_size, 3, args.seq_len, args.height, args.width, device=bench.device)
    for share in (1.0, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.65, 0.6, 0.55, 0.5):
        hidden = 16 * round(share * args.mlp_ratio * args.d_model * 2 / 3 / 16)  # aligned, so that it stays quick
        model = build(hidden)
        with mock.patch.object(dreamer4, "causal_lower_right", return_value=None):  # torch's FLOP counter trips on it
            size = worker.size(model, partial(model, clips), bench)
        if size["flops"] <= bench.flops:
            break
    return adamw_step(model, partial(model, clips), args.batch_size * args.seq_len, bench), named("dreamer4") | size


def moe_step(bench: Namespace) -> Case:
    """Qwen3-MoE has no shared expert, so it gets one more routed expert, and one more for each token."""
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    args = Namespace(**bench.flags)
    config = Qwen3MoeConfig(
        vocab_size=args.vocab,
        hidden_size=args.d_model,
        num_hidden_layers=args.depth,
        num_attention_heads=args.n_heads,
        num_key_value_heads=args.n_kv_heads,
        head_dim=args.head_dim,
        intermediate_size=args.d_expert,
        moe_intermediate_size=args.d_expert,
        num_experts=args.n_experts + 1,
        num_experts_per_tok=args.top_k + 1,
        mlp_only_layers=list(range(args.dense_layers)),
        tie_word_embeddings=True,
        output_router_logits=True,
        use_cache=False,
        attn_implementation="sdpa",
        experts_implementation="grouped_mm",
    )
    model = Qwen3MoeForCausalLM(config).to(bench.device)
    ids = torch.randint(args.vocab, (args.batch_size, args.seq_len), device=bench.device)

    def loss() -> Tensor:
        return model(input_ids=ids, labels=ids).loss

    return adamw_step(model, loss, ids.numel(), bench), named("transformers") | worker.size(model, loss, bench)


def muon_step(bench: Namespace) -> Case:
    """torch's Muon always iterates in bf16. Where that is emulated, and slow, it gets float32 as ours does."""
    if not ranks.has_bf16(torch.device(bench.device)):
        mock.patch.object(Tensor, "bfloat16", Tensor.clone).start()
    iterated = torch.optim._muon._zeropower_via_newtonschulz(torch.eye(2), (1.0, 0.0, 0.0), 1, 1e-7)
    matrices = worker.muon_matrices(bench)
    work = worker.muon_case(matrices, torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw"))
    return work, named("torch") | worker.size(matrices, work, bench) | {"iterates_in": str(iterated.dtype)}


def fused_ce_memory(bench: Namespace) -> Case:
    return worker.cross_entropy_case(lambda x, w, targets: F.cross_entropy(x @ w.T, targets, reduction="sum"), bench)


def as_lerobot_v3(bench: Namespace) -> Path:
    """lerobot reads only v3. Anything else it writes again itself, as its own default video."""
    import av
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    if bench.format.startswith("lerobot v3"):
        return Path(bench.root)
    root = Path(bench.out, "lerobot-v3")
    if not (root / "written").exists():
        shutil.rmtree(root, ignore_errors=True)
        episodes: list[Any] = [np.load(file, mmap_mode="r")[:, 0].transpose(0, 2, 3, 1) for file in bench.files]
        videos = sorted(Path(bench.root).glob(f"videos/*/{bench.camera}/*.mp4"))[:4]
        episodes += [
            (frame.to_ndarray(format="rgb24") for frame in av.open(str(file)).decode(video=0)) for file in videos
        ]
        dataset = None
        for episode in episodes:
            for frame in episode:
                feature = {"dtype": "video", "shape": frame.shape, "names": ["height", "width", "channels"]}
                if dataset is None:
                    dataset = LeRobotDataset.create("local/bench", round(bench.fps), {bench.camera: feature}, root)
                dataset.add_frame({bench.camera: np.array(frame), "task": "bench"})
            assert dataset is not None
            dataset.save_episode()
        assert dataset is not None, f"{bench.root} has no videos that lerobot can be given"
        dataset.finalize()
        (root / "written").touch()
    return root


def windows(bench: Namespace) -> Case:
    """Random windows of our length and size, with a worker for each core."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from torchvision.transforms.v2 import Resize

    args = Namespace(**bench.flags)
    root = as_lerobot_v3(bench)
    times = {bench.camera: [t * bench.stride / round(bench.fps) for t in range(args.seq_len)]}
    options = {"delta_timestamps": times, "image_transforms": Resize((args.height, args.width))}

    def one_camera(backend: str) -> Any:
        """It would decode every camera, where our window has one."""
        dataset = LeRobotDataset("local/bench", root, video_backend=backend, **options)
        for camera in set(dataset.meta.video_keys) - {bench.camera}:
            del dataset.meta.info["features"][camera]
        return dataset

    try:
        backend = "torchcodec"
        dataset = one_camera(backend)
        dataset[0]  # only decoding shows whether it works
    except (ImportError, RuntimeError, OSError):  # torchcodec needs the system's FFmpeg
        backend = "pyav"
        dataset = one_camera(backend)
    from lerobot.datasets import video_utils

    video_utils._default_decoder_cache.clear()  # forked workers must not share that trial's open file
    sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=10**9)
    workers = min(os.cpu_count() or 1, 16)
    batches = iter(torch.utils.data.DataLoader(dataset, args.batch_size, sampler=sampler, num_workers=workers))
    return lambda: len(next(batches)[bench.camera]), {"version": f"{named('lerobot')['version']} with {backend}"}


streamed_windows = windows


def swm_solver(model: Any, device: str, **settings: int) -> Any:
    from gymnasium.spaces import Box
    from stable_worldmodel import PlanConfig
    from stable_worldmodel.solver import CEMSolver

    skip = model.args.frame_stride
    solver = CEMSolver(model, device=device, **settings)
    space = Box(-1, 1, (1, model.action_stats.shape[1] // skip))
    solver.configure(action_space=space, n_envs=1, config=PlanConfig(horizon=5, receding_horizon=5, action_block=skip))
    return solver


def plan(bench: Namespace) -> Case:
    from train_jepa import JEPA

    model = JEPA.load(bench.checkpoint, bench.device)
    solver = swm_solver(model, bench.device, num_samples=300, n_steps=30, topk=30)
    pixels = torch.randint(256, (2, 1, 1, 3, model.args.height, model.args.width), dtype=torch.uint8)
    return lambda: len(solver.solve({"pixels": pixels[0], "goal": pixels[1]})["actions"]), named("stable-worldmodel")


if __name__ == "__main__":
    worker.serve(globals())
