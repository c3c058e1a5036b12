"""Problem sizes, and the ones that the task tests and times."""

from typing import NamedTuple

from mxfp4_mm.errors import InputError
from mxfp4_mm.format import BLOCK
from mxfp4_mm.layouts import K_MULTIPLE, N_MULTIPLE

# The kernels index with 32 bits.
MAX_ELEMENTS = 2**31 - 1
MAX_GROUPS = 4096  # Every block of a kernel may read all of their ends.


class Shape(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


_TESTS = (8, 2112, 7168), (16, 3072, 1536), (64, 3072, 1536), (256, 2880, 512)
BENCHMARK_SHAPES = (
    Shape(4, 2880, 512),
    Shape(16, 2112, 7168),
    Shape(32, 4096, 512),
    Shape(32, 2880, 512),
    Shape(64, 7168, 2048),
    Shape(256, 3072, 1536),
)
TASK_SHAPES = (*map(Shape._make, _TESTS), *BENCHMARK_SHAPES)
TASK_SEEDS = dict(zip(TASK_SHAPES, (124, 6635, 45, 78, 4565, 15, 457, 54, 687, 7856), strict=True))


def require_shape(shape: Shape, layout: str = "shuffled") -> Shape:
    """Return `shape` if the kernels take it."""
    m, n, k = shape
    multiples = (1, N_MULTIPLE, K_MULTIPLE) if layout == "shuffled" else (1, 1, BLOCK)
    for name, size, multiple in zip("MNK", shape, multiples, strict=True):
        if size <= 0 or size % multiple:
            expected = f"a positive multiple of {multiple}" if multiple > 1 else "at least 1"
            raise InputError(f"shape {shape}: expected {name} to be {expected}, got {size}")
    for name, size in (("A", m * k), ("B", n * k), ("the output", m * n)):
        if size > MAX_ELEMENTS:
            raise InputError(
                f"shape {shape}: expected {name} to have fewer than 2^31 elements, got {size:,}"
            )
    return shape


def bucket_of(m: int) -> int:
    """The largest M of those that share one plan with `m`. It is within a sixteenth of it, or 7."""
    return m if m <= 8 else m + -m % (8 if m <= 256 else 1 << m.bit_length() - 5)
