"""This process's place among the ranks, and the few collectives that the trainers need."""

import atexit
import gc
import importlib
import inspect
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from support.errors import InputError, end_with, require
from support.launch import cluster

T = TypeVar("T")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# torch.compiler.disable imports the compiler at once, which would add seconds to --help and to each stage of run.sh.
never_compiled = torch._disable_dynamo


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def cores() -> int:
    """This rank's share of the node's cores."""
    return max(1, cluster.cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def find_device(name: str = "auto") -> torch.device:
    """The device that `--device` names, without touching it."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InputError(f"--device {name} is not a device: try cpu, cuda or mps") from error
    available = device.type == "cpu" or (accelerator is not None and accelerator.type == device.type)
    require(available, f"--device {name} is not available here: try cpu")
    return device


def is_laptop(name: str | torch.device) -> bool:
    """Whether this is a CPU or Apple's MPS: they take float32, and share the host's memory."""
    device = find_device(name) if isinstance(name, str) else name
    return device.type in ("cpu", "mps")


def pick_device(name: str = "auto") -> torch.device:
    """The device that `--device` means for this rank, made current."""
    device = find_device(name)
    if device.type == "cpu":
        return torch.device("cpu")
    require(device.index is None or size() == 1, f"--device {name} would put every rank on one device: drop the index")
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    count = torch.accelerator.device_count()
    require(index < count, f"device {index} was asked for, but {count} are visible: lower NUM_GPUS")
    if device.type == "mps":
        return device
    torch.accelerator.set_device_index(index)
    return torch.device(device.type, index)


def has_bf16(device: torch.device) -> bool:
    """Whether bfloat16 matrix products are native, and so quick."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        return hasattr(torch.cpu, "_is_avx512_bf16_supported") and torch.cpu._is_avx512_bf16_supported()
    return device.type != "mps"


def default_precision(device: torch.device) -> str:
    if is_laptop(device):
        return "fp32"
    return "bf16" if has_bf16(device) else "fp16"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return nullcontext() if precision == "fp32" else torch.autocast(device.type, DTYPES[precision])


def follow_launcher() -> None:
    if os.environ.keys() & {"LOCAL_RANK", "FLATWORLD_LAUNCHER"}:
        end_with(int(os.environ.get("FLATWORLD_LAUNCHER", os.getppid())))


def connect(device: torch.device) -> None:
    if size() == 1:
        return
    timeout = timedelta(seconds=float(os.environ.get("COLLECTIVE_TIMEOUT", 1800)))
    options: dict[str, Any] = {} if device.type == "cpu" else {"device_id": device}
    importlib.import_module("torch.distributed.nn")  # imported later, its default arguments would keep the group alive
    dist.init_process_group(dist.get_default_backend_for_device(device), timeout=timeout, **options)
    if device.type == "cpu":
        atexit.register(end_gloo_threads, [dist.group.WORLD])


def end_gloo_threads(groups: list[Any]) -> None:
    """One that frees a tensor while Python exits aborts the process. They end with the last reference to their group.

    That has to be ours and not DDP's, which would wait for them while it holds the GIL that they need.
    """
    if dist.is_initialized():
        dist.destroy_process_group()
    gc.collect()
    groups.clear()


def disconnect() -> None:
    if dist.is_initialized():
        gather(None)  # nobody leaves while another rank still talks
        dist.destroy_process_group()


def ddp_options(device: torch.device) -> dict[str, Any]:
    """Buffers already agree between ranks, so they are not broadcast.

    DDP lays its buckets out anew after its first step, which changes the order of a sum over three or more ranks.
    Looking for unused parameters stops that, and so keeps a CPU run's bits across a resume.
    """
    known = inspect.signature(torch.nn.parallel.DistributedDataParallel).parameters
    buffers = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"  # its older name
    if device.type == "cpu":
        return {buffers: False, "find_unused_parameters": size() > 2}
    return {buffers: False, "device_ids": [device.index], "gradient_as_bucket_view": True}


def sync_if(ddp: Any, last: bool) -> AbstractContextManager[Any]:
    """Gradients are reduced once a step, by its last micro-batch."""
    return nullcontext() if last or size() == 1 else ddp.no_sync()


def seed(device: torch.device, *key: int) -> None:
    """Make torch's own draws (initial weights, dropout) a function of `key`."""
    value = int(np.random.SeedSequence(key).generate_state(1)[0])
    torch.default_generator.manual_seed(value)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(value)


def mean(tensor: Tensor) -> Tensor:
    """The mean over ranks, without a gradient."""
    if not dist.is_initialized():
        return tensor.detach()
    tensor = tensor.detach() / size()
    dist.all_reduce(tensor)
    return tensor


class _Sum(torch.autograd.Function):
    """torch's public differentiable collectives are deprecated, in favour of private ones."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _Sum.apply(grad)


@never_compiled
def mean_with_grad(tensor: Tensor) -> Tensor:
    """The mean over ranks. Under DDP's averaging, its gradient is the one that a single rank would get."""
    return _Sum.apply(tensor) / size() if dist.is_initialized() else tensor


def concat_with_grad(tensor: Tensor) -> Tensor:
    """Every rank's rows, in rank order."""
    if not dist.is_initialized():
        return tensor
    # Each rank fills its own rows and leaves the others' zero, so the sum over ranks has them all.
    parts = [torch.zeros_like(tensor) for _ in range(size())]
    parts[rank()] = tensor * size()
    return mean_with_grad(torch.cat(parts))


def gather(value: T) -> list[T]:
    """Every rank's Python value. It waits for the device, so keep it out of a training step."""
    if not dist.is_initialized():
        return [value]
    values = [value] * size()
    dist.all_gather_object(values, value)
    return values


def on_first(work: Callable[[], T]) -> T:
    """Do `work` on rank 0. Every rank gets its result, or its refusal. Ranks that are not connected each do it."""
    if not dist.is_initialized():
        return work()
    results: list[Any] = [None]
    if rank() == 0:
        try:
            results[0] = work()
        except InputError as error:
            results[0] = error
    dist.broadcast_object_list(results)
    if isinstance(results[0], InputError):
        raise results[0]
    return results[0]


def share(items: Sequence[T]) -> Sequence[T]:
    """This rank's part of some work."""
    return items[rank() :: size()]
