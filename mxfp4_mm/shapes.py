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


# Each shape with the task's seed for it.
TEST_SEEDS = {
    Shape(8, 2112, 7168): 124,
    Shape(16, 3072, 1536): 6635,
    Shape(64, 3072, 1536): 45,
    Shape(256, 2880, 512): 78,
}
BENCHMARK_SEEDS = {
    Shape(4, 2880, 512): 4565,
    Shape(16, 2112, 7168): 15,
    Shape(32, 4096, 512): 457,
    Shape(32, 2880, 512): 54,
    Shape(64, 7168, 2048): 687,
    Shape(256, 3072, 1536): 7856,
}
TASK_SEEDS = TEST_SEEDS | BENCHMARK_SEEDS
BENCHMARK_SHAPES = tuple(BENCHMARK_SEEDS)
TASK_SHAPES = tuple(TASK_SEEDS)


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
