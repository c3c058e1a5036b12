"""What a call asks of the Hopper kernels, apart from M."""

from typing import NamedTuple


class Product(NamedTuple):
    n: int
    k: int  # a multiple of 32
    activations: str = "mxfp4"  # or "bf16" or "fp8"
    shuffled: bool = True  # the task's layout of the weight, or else the standard one
    half: bool = False  # x, the bias and the output are fp16 rather than bf16
    groups: int = 0  # weights in a stack, which has the standard layout; 0 for one matrix

    @property
    def mode(self) -> str:
        """The name under which the selection keeps its variants."""
        return "task" if self.shuffled else "grouped " * bool(self.groups) + self.activations
