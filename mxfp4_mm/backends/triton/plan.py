"""A sequence of Triton launches as data, so that running and inspecting it cannot disagree."""

from dataclasses import dataclass
from typing import Any

import torch
import triton

from mxfp4_mm.errors import UnsupportedError

TritonBuffers = dict[str, tuple[tuple[int, ...], torch.dtype]]

# Fusion changes no result here, but Triton 3.9 warns unless it is told what to do.
TRITON_OPTIONS = {"enable_fp_fusion": True}


def require_recent_triton() -> None:
    """Triton 3.5, which torch 2.9 brings, cannot compile the fused kernel."""
    if [int(part) for part in triton.__version__.split(".")[:2]] < [3, 6]:
        raise UnsupportedError(
            f"the kernels need Triton 3.6 or later, got {triton.__version__}; torch 2.10 brings it"
        )


@dataclass(frozen=True)
class TritonLaunch:
    kernel: Any
    programs: int
    tensors: dict[str, str]  # the buffer that each pointer parameter takes
    values: dict[str, Any]  # every other parameter
    options: dict[str, int]  # for the compiler


@dataclass(frozen=True)
class TritonPlan:
    inputs: TritonBuffers
    created: TritonBuffers  # new on every call, so that concurrent calls share nothing
    launches: tuple[TritonLaunch, ...]

    def __post_init__(self) -> None:
        require_recent_triton()

    def run(self, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        """Launch everything, and return the buffers by name."""
        buffers = dict(zip(self.inputs, inputs, strict=True))
        for name, (size, dtype) in self.created.items():
            buffers[name] = torch.empty(size, dtype=dtype, device=inputs[0].device)
        for launch in self.launches:
            tensors = {parameter: buffers[name] for parameter, name in launch.tensors.items()}
            try:
                launch.kernel[(launch.programs,)](**tensors, **launch.values, **launch.options)
            except triton.OutOfResources as error:
                raise UnsupportedError(f"these tiles are too large for the GPU: {error}") from error
        return buffers

    def precompile(self) -> None:
        """Compile every launch for the current GPU, into Triton's cache, and run none."""
        specs = (self.inputs | self.created).items()
        buffers = {name: torch.empty(s, dtype=dtype, device="meta") for name, (s, dtype) in specs}
        for launch in self.launches:
            tensors = {parameter: buffers[name] for parameter, name in launch.tensors.items()}
            launch.kernel.warmup(**tensors, **launch.values, **launch.options, grid=(1,))
