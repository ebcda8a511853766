"""What the NVIDIA driver says of this machine, and which build of torch suits it. It needs only the standard library.

The limits are those of PyTorch's support matrix (RELEASE.md). PyPI's torch is built for CUDA 13.
"""

import os
import subprocess
from dataclasses import dataclass

INDEX = "https://download.pytorch.org/whl"
LEAST_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA
TURING = 7.5  # the least compute capability that CUDA 13 builds have kernels for
BLACKWELL = 10.0  # the least that needs CUDA 12.8


@dataclass
class Gpu:
    name: str
    driver: int
    capability: float  # 0 if the driver is too old to say


def query(columns: str) -> list[list[str]]:
    command = ["nvidia-smi", f"--query-gpu={columns}", "--format=csv,noheader"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
    return [[cell.strip() for cell in line.split(",")] for line in lines if "," in line]


def number_in(text: str) -> float:
    """580.65.06 → 580.65, and [N/A] → 0."""
    try:
        return float(".".join(text.split(".")[:2]))
    except ValueError:
        return 0


def listed() -> list[Gpu]:
    rows = query("name,driver_version,compute_cap") or [[*row, ""] for row in query("name,driver_version")]
    return [Gpu(row[0], int(number_in(row[-2])), number_in(row[-1])) for row in rows]


def are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0") in ("", "-1", "NoDevFiles")


def index_for(gpus: list[Gpu]) -> str:
    """Where torch has to come from, or nothing if PyPI's will do. TORCH_INDEX overrules that."""
    if os.environ.get("TORCH_INDEX"):
        return os.environ["TORCH_INDEX"]
    if all(gpu.driver >= LEAST_DRIVER[13] and gpu.capability >= TURING for gpu in gpus):
        return ""
    return f"{INDEX}/cu128" if any(gpu.capability >= BLACKWELL for gpu in gpus) else f"{INDEX}/cu126"


def pip_words(index: str) -> list[str]:
    """Without --force-reinstall, pip would keep another build of the same version. torchvision has to match torch."""
    return [
        "-m",
        "pip",
        "install",
        "--force-reinstall",
        "torch",
        "torchvision",
        *(["--index-url", index] * bool(index)),
    ]
