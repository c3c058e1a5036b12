"""The device that the commands run on, and what a device's kernels are built for."""

import re
import warnings
from dataclasses import replace
from pathlib import Path

import torch

from mxfp4_mm.errors import UnsupportedError
from mxfp4_mm.problem import Settings
from mxfp4_mm.runtime.variables import cpu_is_deliberate
from mxfp4_mm.target import ARCHITECTURES, Target, target_of

_AMD_DRIVER = Path("/dev/kfd")
_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


def _amd_architectures() -> set[str]:
    """What AMD's kernel driver lists, such as gfx950. It writes that one as 90500."""
    found = set()
    for path in _AMD_NODES.glob("*/properties"):
        try:
            match = re.search(r"^gfx_target_version ([1-9]\d*)$", path.read_text(), re.MULTILINE)
        except PermissionError:  # a GPU that this container was not given
            continue
        if match:
            number = int(match[1])
            found.add(f"gfx{number // 10000}{number // 100 % 100:x}{number % 100:x}")
    return found


def _report_unused_amd_gpu() -> None:
    architectures = _amd_architectures()
    gpu = f"an AMD GPU ({', '.join(sorted(architectures))})" if architectures else "an AMD GPU"
    cause = (
        "ROCm cannot open it; check the permissions of /dev/kfd and /dev/dri"
        if torch.version.hip
        else f"torch {torch.__version__} is not a ROCm build; install one from pytorch.org"
    )
    message = f"this machine has {gpu}, but {cause}. MXFP4_BACKEND=torch asks for the CPU"
    if architectures and not architectures & ARCHITECTURES.keys():
        warnings.warn(message, stacklevel=1)  # a laptop's graphics, which could not run it anyway
    else:
        raise UnsupportedError(message)


def default_device() -> torch.device:
    """The current GPU, or the CPU if there is none."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if _AMD_DRIVER.exists() and not cpu_is_deliberate():
        _report_unused_amd_gpu()
    return torch.device("cpu")


def target_under(settings: Settings, device: torch.device) -> Target:
    """The device's own target, or that of the older GPU which MXFP4_ARCH names."""
    own, arch = target_of(device), settings.arch
    if arch in (None, own.arch) or own.device.type != "cuda":
        return own
    older = replace(own, name=f"{own.name} as {arch}", arch=arch, is_stand_in=True)
    if own.capabilities.vendor != "nvidia" or int(own.arch[3:]) < int(older.arch[3:]):
        raise UnsupportedError(f"MXFP4_ARCH={arch}: expected a newer NVIDIA GPU, got {own.arch}")
    if own.capabilities.shared_bytes < older.capabilities.shared_bytes:
        raise UnsupportedError(f"MXFP4_ARCH={arch}: {own.arch} has less shared memory than that")
    return older
