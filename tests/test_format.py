import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mxfp4_mm.errors import InputError
from mxfp4_mm.format import E2M1_VALUES, dequantize, quantize


def block(*values):
    return torch.tensor([[*values] + [0.0] * (32 - len(values))], dtype=torch.bfloat16)


def test_quantize_gives_aiters_bytes_for_every_finite_case(golden):
    finite = {name: c for name, c in golden("quant").items() if not name.startswith("nonfinite")}
    assert len(finite) >= 12
    for name, case in finite.items():
        packed, scales = quantize(case["x"])
        assert torch.equal(scales, case["scale"]), name
        assert torch.equal(packed, case["q"]), name


def test_dequantized_product_equals_the_golden_one(golden):
    for name, case in golden("gemm").items():
        a = dequantize(case["A_q"], case["A_scale"], torch.float64)
        b = dequantize(case["B_q"], case["B_scale"], torch.float64)
        torch.testing.assert_close(a @ b.T, case["C_f64"], rtol=1e-12, atol=0, msg=name)


@pytest.mark.parametrize(
    ("values", "scale", "rounded"),
    [
        ([4, 1.25, 0.25, 2.5], 127, [4, 1, 0, 2]),
        ([0.75, 1.75, 3.5, 5, 6.5], 127, [1, 2, 4, 4, 6]),
        ([2, -0.625], 126, [2, -0.5]),  # -1 in units of the scale
        ([7], 128, [8]),
        ([2.0**-128], 0, [2.0**-128]),
        ([0], 0, [0]),
    ],
)
def test_literal_blocks(values, scale, rounded):
    packed, scales = quantize(block(*values))
    assert scales.tolist() == [[scale]]
    assert torch.equal(dequantize(packed, scales), block(*rounded).float())


def test_even_k_is_the_low_nibble_and_the_sign_survives_rounding_to_zero():
    assert quantize(block(6, -0.5, -0.1, -0.0))[0][0, :2].tolist() == [0x97, 0x88]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_every_code_at_every_scale(dtype):
    pairs = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 2, dtype=torch.uint8)
    values = [sign * v for sign in (1, -1) for v in E2M1_VALUES] * 2
    rows = [[v * 2.0 ** (s - 127) for v in values] for s in range(255)]
    got = dequantize(pairs.repeat(256, 1), torch.arange(256).to(torch.uint8)[:, None], dtype)
    assert torch.equal(got[:255], torch.tensor(rows, dtype=torch.float64).to(dtype))
    assert got[255].isnan().all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf, 1.75 * 2.0**127])
def test_a_nonfinite_block_is_nan_and_leaves_its_neighbour_alone(bad):
    packed, scales = quantize(torch.cat((block(1, bad), block(4)), dim=1))
    assert scales.tolist() == [[255, 127]]
    assert packed.tolist() == [[0] * 16 + [6] + [0] * 15]


@given(seed=st.integers(0, 2**31), exponent=st.integers(-130, 120))
def test_each_value_goes_to_a_nearest_one_and_stays_there(seed, exponent):
    noise = torch.randn(3, 2, 64, generator=torch.Generator().manual_seed(seed))
    x = (noise * 2.0**exponent).bfloat16()
    packed, scales = quantize(x)
    rounded = dequantize(packed, scales, torch.float64)
    unit = 2.0 ** (scales.double().repeat_interleave(32, dim=-1) - 127)
    distances = (x.double().abs()[..., None] - unit[..., None] * torch.tensor(E2M1_VALUES)).abs()
    assert torch.equal((rounded - x.double()).abs(), distances.amin(dim=-1))
    assert torch.equal(dequantize(*quantize(rounded.bfloat16()), torch.float64), rounded)


def test_strided_empty_and_long_inputs():
    x = torch.randn(64, 20000, generator=torch.Generator().manual_seed(0)).bfloat16().T
    packed, scales = quantize(x)
    assert torch.equal(packed[-3:], quantize(x[-3:].contiguous())[0])
    assert torch.equal(dequantize(packed, scales)[-3:], dequantize(packed[-3:], scales[-3:]))
    assert dequantize(*quantize(x[:0])).shape == (0, 64)


def test_torchs_own_fp4_and_e8m0_dtypes_are_taken():
    packed, scales = quantize(block(3, -1))
    typed = packed.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
    assert torch.equal(dequantize(*typed), block(3, -1).float())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize([1.0]), "x: expected a torch.Tensor, got list"),
        (lambda: quantize(torch.zeros(32)), "x: expected dtype torch.bfloat16, got torch.float32"),
        (lambda: quantize(block(1)[:, :30]), r"x: .* multiple of 32, got \[1, 30\]"),
        (lambda: dequantize(*quantize(block(1))[::-1]), r"packed: .* got \[1, 1\]"),
        (lambda: dequantize(*[quantize(block(1))[0]] * 2), r"scales: expected shape \[1, 1\]"),
        (lambda: dequantize(*quantize(block(1)), torch.int8), "dtype: .* got torch.int8"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
