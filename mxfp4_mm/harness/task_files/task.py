"""The task's types, under the names that its eval.py and submissions import."""

from typing import TypeAlias, TypedDict

import torch

from mxfp4_mm.harness.inputs import TaskInput

input_t: TypeAlias = TaskInput  # (A, B, B_q, B_shuffle, B_scale_sh)
output_t: TypeAlias = torch.Tensor  # bf16 [M, N]


class TestSpec(TypedDict):
    """The arguments of `reference.generate_input`."""

    m: int
    n: int
    k: int
    seed: int
