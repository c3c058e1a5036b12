"""The operator `gated_linear`, on any device."""

import pytest
import torch

from mxfp4_mm import InputError, MXFP4Weight, Swiglu, precompile
from tests.backends.cuda.cases import GATES, product_of, random_case

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
gated_linear = torch.ops.mxfp4_mm.gated_linear


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("gate", GATES, ids=["interleaved", "halves"])
@pytest.mark.parametrize("activations", ["bf16", "fp8"])
def test_it_is_the_gate_of_the_product_for_any_rows(device, gate, activations):
    case = random_case(product_of(activations, 70, 96, gate=gate), 6, device=device)
    case.x.div_(4), case.bias.div_(16)
    strided = case.x.T.contiguous().T.view(2, 3, 96)
    for x in (case.x, strided):
        result = gated_linear(x, *case[2:5], activations, *gate)
        assert result.shape == (*x.shape[:-1], 35)
        case.assert_right(result.view(6, 35))
    assert gated_linear(case.x[:0], *case[2:5], activations, *gate).shape == (0, 35)
    torch.library.opcheck(gated_linear, (strided, *case[2:5], activations, *gate))


@pytest.mark.parametrize("shape", [(7, 64), (2, 8, 64)], ids=["odd", "stack"])
def test_a_weight_that_has_no_two_halves_is_refused(shape):
    weight, x = MXFP4Weight.from_float(torch.randn(shape)), torch.randn(1, 64)
    with pytest.raises(InputError, match=r"codes: expected shape \[2 I, K/2\]"):
        gated_linear(x, weight.codes, weight.scales, None, "bf16", *GATES[1])
    with pytest.raises(InputError, match="gate: expected a matrix"):
        precompile(weight, gate=Swiglu())


def test_precompile_refuses_any_other_gate():
    with pytest.raises(InputError, match="gate: expected a Swiglu"):
        precompile(MXFP4Weight.from_float(torch.randn(8, 64)), gate=torch.nn.SiLU())
