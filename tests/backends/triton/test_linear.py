"""The public calls on a GPU that Triton serves, with its kernels run by the interpreter."""

import pytest
import torch

pytest.importorskip("triton")

from mxfp4_mm import MXFP4Weight, grouped_linear, linear, plan
from mxfp4_mm.runtime import operands
from mxfp4_mm.target import Target
from tests.backends.triton.test_kernels import interpreter  # noqa: F401
from tests.test_linear import MODES, assert_close, case, exact_grouped_linear, exact_linear


def on_an_a100(x, w, bias, ends, activations):
    operands.target_of = lambda device: Target(device, "", "sm_80", 108)  # in this process alone
    weight, options = MXFP4Weight.from_float(w), {"activations": activations}
    assert plan(x, weight, bias, ends=ends, **options).backend == "triton"
    if ends is None:
        return linear(x, weight, bias, **options)
    return grouped_linear(x, weight, ends, bias, **options)


@pytest.mark.parametrize("activations", MODES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_linear_with_leading_dimensions(interpreter, activations, dtype):  # noqa: F811
    x, w, bias = case(18, 37, 160, dtype)
    y = interpreter(on_an_a100, x.view(2, 9, 160), w, bias, None, activations)
    assert y.dtype == dtype
    assert_close(y, exact_linear(x, w, bias, activations).view(2, 9, 37))


def test_a_stack(interpreter):  # noqa: F811
    (x, w, bias), ends = case(24, 20, 96, experts=(3,)), [5, 5, 23]
    y = interpreter(on_an_a100, x, w, bias, torch.tensor(ends).int(), "bf16")
    assert_close(y, exact_grouped_linear(x, w, bias, ends, "bf16"))
