"""A pretend GPU: tensors that say cuda:0 and keep their values on the CPU, under CUDA's own autocast rules.

It raises where devices mix, and where Apple's MPS would: at float64, and at adaptive pooling of sizes that do not
divide. It prints each line at which a training step would wait for the device. It runs no real kernel and no NCCL.
It needs a CUDA build of torch, whose private functions it uses, and DRIVER in LD_PRELOAD.
"""

import ctypes
import gc
import importlib
import json
import multiprocessing
import os
import runpy
import sys
import threading
import traceback
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

ROOT = Path(__file__).resolve().parents[1]
GPU = torch.device("cuda", 0)
aten = torch.ops.aten
# Autograd asks c10 how many devices there are, and the driver whether it has a context on one.
DRIVER = """
int devices;
signed char device_count(void) __asm__("_ZN3c104cuda12device_countEv");
signed char device_count(void) { return devices; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) { *flags = 0; *is_active = 1; return 0; }
"""
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
POOLING = (aten._adaptive_avg_pool2d, aten.adaptive_max_pool2d)
waits = None  # a set of places, during a step


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_mps = True  # for code that takes float64 wherever there is that

    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError(f"MPS has no float64, in {our_function()}")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=GPU, **layout)
        tensor.values_on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return run(operator, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def __reduce_ex__(self, protocol):
        return self.values_on_cpu.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy


class Everywhere(TorchDispatchMode):
    """For operators that get no tensor on the GPU, but make one."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return run(operator, args, kwargs or {})


def our_function():
    frames = [frame for frame in traceback.extract_stack() if frame.filename.startswith(str(ROOT))]
    ours = [frame for frame in frames if "site-packages" not in frame.filename and "/tests/" not in frame.filename]
    return ours[-1].name if ours else "?"


def would_wait(operator, args, kwargs, on_gpu, on_cpu, gives_gpu):
    packet = operator.overloadpacket
    if packet is aten._to_copy:
        return bool(on_gpu) != gives_gpu and not (gives_gpu and kwargs.get("non_blocking"))
    if packet is aten.copy_:
        is_blocking = not (args[2:] == (True,) and isinstance(args[0], OnGpu))
        return isinstance(args[0], OnGpu) != isinstance(args[1], OnGpu) and is_blocking
    if not on_gpu:
        return False
    if packet in INDEXING:
        return bool(on_cpu) or any(index is not None and index.dtype == torch.bool for index in args[1])
    reads_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
    return bool(reads_values) and kwargs.get("output_size") is None


def on_the_cpu(operator, args, kwargs):
    """A few of CUDA's kernels have no twin on the CPU."""
    packet = operator.overloadpacket
    if packet in (aten._softmax, aten._log_softmax) and args[2]:  # from half to float
        return operator(args[0].float(), args[1], False)
    if packet in (aten._softmax_backward_data, aten._log_softmax_backward_data):
        grad, output, dim, input_dtype = args
        return operator(grad, output, dim, grad.dtype).to(input_dtype)
    if packet in (aten._fused_rms_norm, aten._fused_rms_norm_backward):
        return torch._decomp.decomposition_table[operator](*args, **kwargs)
    return operator(*args, **kwargs)


def run(operator, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    on_gpu = [tensor for tensor in tensors if isinstance(tensor, OnGpu)]
    on_cpu = [tensor for tensor in tensors if not isinstance(tensor, OnGpu) and tensor.ndim]  # scalars go anywhere
    packet = operator.overloadpacket
    may_mix = packet is aten.copy_ or (packet in INDEXING and isinstance(args[0], OnGpu))
    if on_gpu and on_cpu and not may_mix:
        raise RuntimeError(f"{operator} got tensors on cuda:0 and on the CPU, in {our_function()}")
    if on_gpu and packet in POOLING and any(max(pair) % min(pair) for pair in zip(args[0].shape[-2:], args[1])):
        raise RuntimeError(f"MPS pools only sizes that divide, in {our_function()}")
    gives_gpu = torch.device(kwargs["device"]).type == "cuda" if kwargs.get("device") else bool(on_gpu)
    if waits is not None and would_wait(operator, args, kwargs, on_gpu, on_cpu, gives_gpu):
        waits.add(our_function())

    def unwrap(leaf):
        return leaf.values_on_cpu if isinstance(leaf, OnGpu) else leaf

    cpu_kwargs = tree_map(unwrap, kwargs)
    cpu_kwargs.pop("pin_memory", None)
    if kwargs.get("device") and gives_gpu:
        cpu_kwargs["device"] = torch.device("cpu")
    with torch._C._DisableAutocast():
        result = on_the_cpu(operator, tree_map(unwrap, args), cpu_kwargs)
    if on_gpu and torch.Tag.inplace_view in operator.tags:  # the wrapper's own shape has to follow
        with no_dispatch(), torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.Meta):
            operator(*args, **kwargs)

    changed = {id(unwrap(tensor)): tensor for tensor in tensors} if operator._schema.is_mutable else {}

    def wrap(leaf):
        if id(leaf) in changed:
            return changed[id(leaf)]
        return OnGpu(leaf) if gives_gpu and isinstance(leaf, torch.Tensor) else leaf

    return tree_map(wrap, result)


def attention(query, key, value, attn_mask=None, **options):
    """torch would ask the driver which kernel to take."""
    if torch.is_autocast_enabled("cuda"):
        query, key, value = (x.to(torch.get_autocast_dtype("cuda")) for x in (query, key, value))
    assert query.dtype == key.dtype == value.dtype
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    with torch.autocast("cuda", enabled=False):
        return aten._scaled_dot_product_attention_math(query, key, value, attn_mask, **options)[0]


def answer_for_the_driver():
    def always(value):
        return lambda *args, **kwargs: value

    answers = {
        torch.accelerator: {
            "current_accelerator": torch.device("cuda"),
            "is_available": True,
            "device_count": 1,
            "current_device_index": 0,
            "set_device_index": None,
            "synchronize": None,
            "max_memory_allocated": 2e9,
        },
        torch.cuda: {
            "_lazy_init": None,
            "is_available": True,
            "device_count": 1,
            "current_device": 0,
            "manual_seed": None,
            "is_current_stream_capturing": False,
            "is_bf16_supported": True,
            "get_device_name": "pretend GPU",
            "get_device_capability": (9, 0),
            "mem_get_info": (8e9, 8e9),
        },
    }
    for module, values in answers.items():
        for name, value in values.items():
            setattr(module, name, always(value))
    torch.Tensor.pin_memory = lambda tensor: tensor.clone()
    generator = torch.Generator
    torch.Generator = lambda device=None: generator()
    F.scaled_dot_product_attention = attention
    torch.backends.cudnn.enabled = False


def watch_steps():
    from optim import NanGuard
    from support import hardware
    from support.meter import Meter

    remember_buffers = NanGuard.remember_buffers
    end_step = Meter.end_step

    def beginning(*args):
        global waits
        waits = set()
        remember_buffers(*args)

    def ending(*args):
        global waits
        print(f"a step waited in: {' '.join(sorted(waits))}", flush=True)
        waits = None
        end_step(*args)

    NanGuard.remember_buffers = beginning
    Meter.end_step = ending
    hardware.matmul_peak = lambda *args: 1e12  # it would multiply large matrices


def install():
    """For the rest of this process, in every thread."""
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    torch._C._ensureCUDADeviceGuardSet()
    ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "devices").value = 8  # as torch's own stand-in has
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    answer_for_the_driver()
    watch_steps()

    def enter():
        torch._C._set_only_lift_cpu_tensors(True)
        torch.autograd.set_multithreading_enabled(False)
        Everywhere().__enter__()

    run_thread = threading.Thread.run
    threading.Thread.run = lambda thread: (enter(), run_thread(thread))
    enter()


def run_commands(commands):
    """Each is a log's name, Python to run first, and a command line. They are forked, to share the slow imports."""
    for module in ("torch._dynamo", "torch.utils.flop_counter"):
        importlib.import_module(module)
    for log, prelude, argv in commands:
        process = multiprocessing.get_context("fork").Process(target=run_command, args=(log, prelude, argv))
        process.start()
        process.join()
        with open(log, "a") as file:
            print(f"status {process.exitcode}", file=file)


def run_command(log, prelude, argv):
    gc.freeze()
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    install()
    exec(prelude, {})
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    run_commands(json.load(sys.stdin))
