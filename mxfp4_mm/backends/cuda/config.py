"""What each kernel's configuration owns: its refusal, its builds, its launches and its estimate."""

import math
import struct
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mxfp4_mm.backends.cuda.model import Rates, row_tiles
from mxfp4_mm.errors import InputError
from mxfp4_mm.layouts import ceil_div
from mxfp4_mm.problem import ACTIVATIONS, Problem

# How many values of M each launch remembers. Any other costs a few microseconds more.
KEPT_SIZES = 16384

# (stream, the packed `Arguments` of the kernel, and the grid's x, y and z)
Launch = Callable[[int, bytes, int, int, int], None]
# (stream, M, and the addresses of x, the codes, the scales, the bias or 0, the output, and a
# stack's ends or 0). One that gathers its M rows also takes the number of rows of x.
Multiply = Callable[..., None]


# Each type's format and alignment. "N" is 64 bits, which Python packs much faster than "Q".
_TYPES = {"pointer": ("N", 8), "u32": ("I", 4), "TensorMap": ("128s", 64)}
_TYPES["Stack"] = "NI4x", 8  # which takes two values: the address of the ends, and their number


class Arguments:
    """A kernel's `struct Arguments`, laid out as C++ does. Each line is a type and its fields."""

    def __init__(self, *lines: str) -> None:
        layout, widest, self.offsets = "", 1, {}
        for kind, *names in map(str.split, lines):
            code, alignment = _TYPES[kind]
            for name in names:
                layout += "x" * (-struct.calcsize(layout) % alignment)
                self.offsets[name] = struct.calcsize(layout)
                layout, widest = layout + code, max(widest, alignment)
        packer = struct.Struct(layout + "x" * (-struct.calcsize(layout) % widest))
        self.size, self.pack = packer.size, packer.pack


class Build(NamedTuple):
    """One compilation: `kernels/<name>.cu`, whose kernel is `mxfp4_<name>`, with these macros."""

    name: str
    arch: str
    macros: tuple[tuple[str, int | str], ...]
    threads: int  # of a block
    shared_bytes: int
    arguments: Arguments
    carveout: int = -1  # the percentage of an SM's most shared memory to ask for, if any

    @classmethod
    def of(cls, name: str, problem: Problem, arguments: Arguments, **macros: Any) -> "Build":
        """`macros` are in lower case, and include `threads` and `shared_bytes`."""
        arch = problem.target.arch + "a" * problem.target.capabilities.warpgroup_matrix
        if problem.target.is_stand_in:  # whose driver translates the PTX
            arch = arch.replace("sm", "compute")
        named = ((key.upper(), int(v) if isinstance(v, bool) else v) for key, v in macros.items())
        return cls(name, arch, tuple(named), macros["threads"], macros["shared_bytes"], arguments)


def x_macros(problem: Problem) -> dict[str, int]:
    activations = ACTIVATIONS.index(problem.operation.activations)  # as in quantize.cuh
    return {"activations": activations, "half_x": problem.operation.dtype == "float16"}


def _gate_macros(problem: Problem) -> dict[str, Any]:
    """See output.cuh."""
    if problem.operation.epilogue is None:
        return {"gate": 0, "swiglu": 0}
    alpha, limit, shift, interleaved = problem.operation.epilogue
    fields = array("f", (alpha, math.inf if limit is None else limit, shift))
    bits = ",".join(map(hex, array("I", fields.tobytes())))
    return {"gate": 1 if interleaved else 2, "swiglu": bits}


class CudaConfig(ABC):
    """Each kind is a frozen dataclass, whose fields tuning tables store by name."""

    MAX_SHARED_BYTES = 227 * 1024
    tile_m: int
    tile_n: int
    split: int

    def refusal(self, problem: Problem) -> str | None:
        """Why it would not give the right result, or None if it would."""
        gpu = problem.target.capabilities
        if self.split > 1 and not gpu.clusters:
            return "a split of K needs clusters"
        return None

    def for_k(self, k: int) -> "CudaConfig":
        """The variant as it is best set for this K."""
        return self

    def trial_sms(self, sms: int) -> tuple[int, ...]:
        """The numbers of SMs to plan for, so that a small trial takes each way through it."""
        return (sms,)

    def spills(self, problem: Problem) -> bool:
        """Whether the assembler would have to spill, or to serialize the kernel's wgmma."""
        return False

    @abstractmethod
    def builds(self, problem: Problem) -> list[Build]:
        """The kernels of one call, in the order of their launches."""

    @abstractmethod
    def bind(self, problem: Problem, launches: Sequence[Launch]) -> Multiply:
        """The call for any M, from the launch of each build."""

    @abstractmethod
    def estimate(self, problem: Problem, rates: Rates) -> float:
        """The call's microseconds, by the model of `model.py`."""

    def blocks_along(self, n: int) -> int:
        return ceil_div(n, self.tile_n) * self.split

    def blocks(self, problem: Problem) -> int:
        return row_tiles(problem, self.tile_m) * self.blocks_along(problem.shape.n)

    def _require_room(self, shared_bytes: int) -> None:
        if shared_bytes > self.MAX_SHARED_BYTES:
            raise InputError(
                f"{self!r}: expected at most {self.MAX_SHARED_BYTES} bytes of shared memory, "
                f"got {shared_bytes}"
            )

    def _format_macros(self, problem: Problem, is_prepared: bool) -> dict[str, int]:
        """x is prepared if a launch before has made it the 16-bit values to multiply."""
        operation, macros = problem.operation, x_macros(problem) | _gate_macros(problem)
        macros |= {"shuffled": operation.layout == "shuffled", "grouped": operation.grouped}
        macros |= {"gather": operation.gathers}
        macros |= {"aligned_n": problem.shape.n % 4 == 0, "half_out": macros["half_x"]}
        is_bf16 = is_prepared and operation.activations != "fp16"
        return macros | ({"activations": 0, "half_x": False} if is_bf16 else {})

    def _wgmma_macros(self, heights: Sequence[int]) -> dict[str, str]:
        """See ptx/mma.cuh."""
        sums = self.tile_m // 2
        numbers = [f"%{i}" for i in range(sums + 5)]
        inputs = f"{{{','.join(numbers[sums:-1])}}},{numbers[-1]}"
        cases = (
            f'WGMMA({rows},"{{{",".join(numbers[: rows // 2])}}},{inputs}")' for rows in heights
        )
        return {
            "sum_operands": ",".join(f"SUM({i})" for i in range(sums)),
            "wgmma_operands": " ".join(cases),
        }

    def _column_grid(self, n: int) -> tuple[int, int]:
        """Tiles along N take a grid's y and z, because its y alone would stop at 65,535."""
        columns = ceil_div(n, self.tile_n)
        return min(columns, 32768), ceil_div(columns, 32768)

    def _most_row_tiles(self, m: int, groups: int) -> int:
        """Each group may end in a tile that is partly empty, and so may the rows of no group."""
        return (m + min(groups + 1, m) * (self.tile_m - 1)) // self.tile_m
