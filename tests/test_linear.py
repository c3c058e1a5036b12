"""`MXFP4Weight`, `linear` and `grouped_linear` on every backend, against float64."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn.functional import pad

from mxfp4_mm import (
    InputError,
    MXFP4Linear,
    MXFP4Weight,
    UnsupportedError,
    grouped_linear,
    linear,
    pack_weight,
    precompile,
    quantize_fp8,
)
from mxfp4_mm.harness.oracle import exact_activations
from tests.helpers import DEVICES

MODES = ["bf16", "fp8", "mxfp4", "fp16"]
E4M3 = torch.tensor(
    [m * 2.0 ** max(e - 10, -9) for e in range(1, 16) for m in range(8 * (e > 1), 16)]
)[:-1]
E4M3 = E4M3.double()


@pytest.fixture(
    params=[
        "torch",
        pytest.param("triton", marks=pytest.mark.gpu),
        pytest.param("hopper", marks=pytest.mark.hopper),
    ]
)
def device(request, monkeypatch):
    if request.param == "triton":
        monkeypatch.setenv("MXFP4_BACKEND", "triton")
    return "cpu" if request.param == "torch" else "cuda"


def exact_fp8(x):
    """The nearest entry of a list of e4m3's values, a row at a time."""
    rows = []
    for row in x.double().reshape(-1, x.shape[-1]):
        peak = row.abs().max().item()
        if not math.isfinite(peak):
            rows.append(row * math.nan)
            continue
        scale = next(2.0**e for e in range(-126, 128) if peak / 2.0**e <= 448)
        size = row.abs() / scale
        above = torch.searchsorted(E4M3, size).clamp(min=1)
        gap = (E4M3[above] - size) - (size - E4M3[above - 1])
        nearest = torch.where(gap == 0, above - above % 2, above - (gap > 0).long())
        rows.append(E4M3[nearest].copysign(row) * scale)
    return torch.stack(rows).view(x.shape)


def exact_rounding(x, activations):
    x = x.cpu()
    if activations == "fp8":
        return exact_fp8(x if x.itemsize == 2 else x.bfloat16())
    k, x = x.shape[-1], x if (activations, x.dtype) == ("fp16", torch.float16) else x.bfloat16()
    if activations == "mxfp4":
        return exact_activations(pad(x, (0, -k % 32)))[..., :k]
    return x.double()


def exact_linear(x, w, bias, activations):
    product = exact_rounding(x, activations) @ exact_rounding(w, "mxfp4").T
    return product if bias is None else product + bias.cpu().double()


def exact_grouped_linear(x, w, bias, ends, activations):
    expected, start = torch.zeros(len(x), w.shape[1]).double(), 0
    for expert, end in enumerate(ends):
        if min(end, len(x)) > start:
            expected[start:end] = exact_linear(x[start:end], w[expert], bias[expert], activations)
            start = min(end, len(x))
    return expected


def assert_close(result, expected):
    torch.testing.assert_close(
        result.cpu().double(), expected, rtol=0.01, atol=0.01, equal_nan=True
    )


def case(m, n, k, dtype=torch.bfloat16, experts=(), seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = (m, k), (*experts, n, k), (*experts, n)
    x, w, bias = (torch.randn(shape, generator=generator) for shape in shapes)
    return x.to(dtype), (w / math.sqrt(k)).bfloat16(), bias.to(dtype)


def test_the_fp8_twin_on_every_bf16_value_and_every_tie():
    bits = torch.arange(0x7F80).short().view(torch.bfloat16).view(-1, 128)
    rows = torch.cat(
        [torch.cat((bits, -bits.roll(-up, 0)[:, 96:97]), dim=1) for up in (0, 1, 9, 16)]
    )
    values, scales = quantize_fp8(rows)
    assert values.dtype == torch.float8_e4m3fn
    assert torch.equal(values.double() * scales.double(), exact_fp8(rows))
    literal = torch.tensor([[448, 17, 19, 2**-10], [450, 34, -0.0, 3 * 2**-9]]).half()
    values, scales = quantize_fp8(literal)
    assert (values.float() * scales).tolist() == [[448, 16, 20, 0], [448, 32, 0, 2**-7]]


@pytest.mark.parametrize("activations", MODES)
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [(1, 1, 1, torch.bfloat16), (19, 77, 352, torch.float16), (70, 130, 300, torch.bfloat16)],
    ids=str,
)
def test_any_size_with_a_bias_and_an_output(device, activations, m, n, k, dtype):
    x, w, bias = case(m, n, k, dtype)
    operands = x.to(device), MXFP4Weight.from_float(w).to(device), bias.to(device)
    result = linear(*operands, activations=activations)
    assert result.dtype == dtype and result.is_contiguous()
    assert_close(result, exact_linear(x, w, bias, activations))
    for out in (torch.empty_like(result), result.new_empty(m, 2 * n)[:, 1::2]):
        assert linear(*operands, activations=activations, out=out) is out
        assert torch.equal(out, result)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    m=st.integers(1, 300),
    n=st.sampled_from([8, 100, 272]),
    k=st.sampled_from([96, 500]),
    activations=st.sampled_from(MODES),
    spread=st.sampled_from([0, 3, 30]),
    seed=st.integers(0, 99),
)
def test_any_span_of_scales(device, m, n, k, activations, spread, seed):
    x, w, _ = case(m, n, k, seed=seed)
    generator = torch.Generator().manual_seed(seed)
    x, w = (
        t
        * 2.0
        ** torch.randint(-spread, 1, (len(t), 16), generator=generator)
        .repeat_interleave(32, 1)[:, :k]
        .bfloat16()
        for t in (x, w)
    )
    result = linear(x.to(device), MXFP4Weight.from_float(w.to(device)), activations=activations)
    rounded, weights = exact_rounding(x, activations), exact_rounding(w, "mxfp4")
    # The result's own rounding, and the bits that FP8 tensor cores drop from the largest products.
    error, expected = result.cpu().double() - rounded @ weights.T, rounded @ weights.T
    slack = (rounded.abs() @ weights.abs().T) * (2.0**-10 if activations == "fp8" else 2.0**-20)
    assert (error.abs() <= expected.abs() * 2.0**-8 + slack).all()


@pytest.mark.parametrize("activations", MODES)
def test_rounding_extremes_and_nan(device, activations):
    """An identity matrix shows x as the kernel rounded it."""
    x, _, _ = case(40, 1, 64)
    x *= 2.0 ** torch.linspace(-100, 100, 40).round()[:, None]
    x[3, 5], x[4] = math.nan, 0
    x[5, 0] = math.inf if activations in ("fp8", "mxfp4") else 1
    weight = MXFP4Weight.from_float(torch.eye(64, device=device))
    expected = exact_rounding(x, activations)
    expected[expected.isnan().any(dim=1)] = math.nan
    result = linear(x.to(device), weight, activations=activations).cpu().double()
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("m", [3, 256])
def test_fp16_activations_keep_every_bit_of_x(device, m):
    """Each fp16 value meets an identity that is scaled as far as the result's range allows."""
    values = torch.arange(2**16).short().view(torch.float16)
    x = values[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))].view(256, 256)[:m]
    x = x.nan_to_num(0, 0, 0)
    for power in (0, -9, 9, -30, 30):
        weight = MXFP4Weight.from_float(torch.eye(256, device=device) * 2.0**power)
        result = linear(x.to(device), weight, activations="fp16")
        assert torch.equal(result.cpu(), (x.double() * 2.0**power).half())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_wide_inputs_leading_dimensions_strides_and_aliases(device, dtype):
    x, w, bias = case(6, 64, 64, dtype)
    weight, expected = MXFP4Weight.from_float(w).to(device), exact_linear(x, w, bias, "bf16")
    x, bias = x.to(device), bias.to(device)
    assert linear(x, weight, bias).dtype == dtype
    assert_close(linear(x.view(2, 3, 64), weight, bias).view(6, 64), expected)
    x = x.bfloat16()
    assert_close(linear(x.T.contiguous().T, weight, bias), expected)
    assert_close(linear(x[2], weight, bias), expected[2])
    assert_close(linear(torch._neg_view(-x), weight, torch._neg_view(-bias)), expected)
    assert linear(x[:0], weight, bias).shape == (0, 64)
    assert_close(linear(x, weight, bias, out=x), expected)


def test_a_weight_changed_in_place_is_seen(device):
    x, w, _ = case(5, 32, 64)
    weight = MXFP4Weight.from_float(w).to(device)
    before = linear(x.to(device), weight)
    weight.scales.add_(1)
    assert torch.equal(linear(x.to(device), weight), 2 * before)


ENDS = {
    "uneven": [0, 1, 1, 40, 70],
    "rows left over": [3, 3, 20, 21, 50],
    "out of order": [30, 10, 50, -5, 60],
    "out of range": [-(2**31), 20, 2**31 - 1, 0, 5],
}


@pytest.mark.parametrize("activations", MODES)
@pytest.mark.parametrize("ends", ENDS.values(), ids=ENDS)
def test_each_expert_takes_its_own_rows(device, activations, ends):
    x, w, bias = case(70, 40, 96, experts=(5,))
    expected = exact_grouped_linear(x, w, bias, ends, activations)
    weight = MXFP4Weight.from_float(w).to(device)
    ends = torch.tensor(ends, dtype=torch.int32, device=device)
    for dtype in (torch.bfloat16, torch.float32):
        x, bias = x.to(device, dtype), bias.to(device, dtype)
        assert_close(grouped_linear(x, weight, ends, bias, activations=activations), expected)


@pytest.mark.parametrize("activations", MODES)
@pytest.mark.parametrize("ends", ENDS.values(), ids=ENDS)
def test_a_batch_past_the_kernels_limit_goes_in_pieces(device, monkeypatch, activations, ends):
    for module in ("mxfp4_mm.runtime.dispatch", "mxfp4_mm.shapes"):
        monkeypatch.setattr(f"{module}.MAX_ELEMENTS", 6 * 1024)
    x, w, bias = case(140, 33, 96, experts=(5,))
    stack, one = (MXFP4Weight.from_float(each).to(device) for each in (w, w[0]))
    linear(x[None, :2].to(device), one, bias[0].to(device), activations=activations)
    y = linear(x.view(2, 70, 96).to(device), one, bias[0].to(device), activations=activations)
    assert_close(y, exact_linear(x, w[0], bias[0], activations).view(2, 70, 33))
    on_device = x.to(device), stack, torch.tensor(ends).int().to(device), bias.to(device)
    y = grouped_linear(*on_device, activations=activations)
    assert_close(y, exact_grouped_linear(x, w, bias, ends, activations))


@pytest.mark.hopper
@pytest.mark.parametrize("activations", MODES)
@pytest.mark.parametrize(("n", "k"), [(4097, 64), (24, 4096)], ids=["result", "input"])
def test_a_layer_takes_more_than_2_to_the_31_elements(activations, n, k):
    x, w, bias = case(7, n, k)
    layer = MXFP4Linear.from_weight(MXFP4Weight.from_float(w), bias, activations=activations).cuda()
    y = layer(x.cuda().repeat(75000, 1, 1))
    assert_close(y[-1], exact_linear(x, w, bias, activations))
    assert (y - y[-1]).abs_().max() < 0.04


def test_gradients_and_function_transforms():
    x, w, bias = case(4, 24, 40, torch.float32)
    weight = MXFP4Weight.from_float(w)
    values = exact_rounding(w, "mxfp4").float()
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        of_x, of_bias = jacobian(lambda x, b: linear(x, weight, b), argnums=(0, 1))(x[0], bias)
        assert torch.equal(of_x, values) and torch.equal(of_bias, torch.eye(24))
    assert torch.equal(torch.func.vmap(lambda row: linear(row, weight))(x), linear(x, weight))
    x, bias = x.requires_grad_(), bias.requires_grad_()
    linear(x, weight, bias, activations="fp8").sum().backward()
    torch.testing.assert_close(x.grad, values.sum(0).expand(4, 40))
    assert bias.grad.tolist() == [4] * 24


def test_a_result_that_has_a_gradient_can_be_written_into():
    x, w, _ = case(6, 5, 64, torch.float32)
    x, weight = x.view(2, 3, 64).requires_grad_(), MXFP4Weight.from_float(w)
    linear(x, weight).mul_(2).sum().backward()
    assert_close(x.grad, 2 * exact_rounding(w, "mxfp4").sum(0).expand(2, 3, -1))


def test_the_gradients_of_a_stack():
    x, w, bias = case(6, 8, 32, torch.float32, experts=(3,))
    ends, values = torch.tensor([2, 2, 5], dtype=torch.int32), exact_rounding(w, "mxfp4").float()
    x, bias = x.requires_grad_(), bias.requires_grad_()
    grouped_linear(x, MXFP4Weight.from_float(w), ends, bias).sum().backward()
    torch.testing.assert_close(x.grad[:5], values.sum(1)[[0, 0, 2, 2, 2]])
    assert not x.grad[5].any() and bias.grad[:, 0].tolist() == [2, 0, 3]


@pytest.mark.parametrize("device", DEVICES)
def test_it_compiles_as_one_graph_and_passes_opcheck(device):
    x, w, bias = (tensor.to(device) for tensor in case(6, 40, 70, experts=(2,)))
    one, stack = MXFP4Weight.from_float(w[0]), MXFP4Weight.from_float(w)
    ends = torch.tensor([1, 3], dtype=torch.int32, device=device)

    def both(x):
        return linear(x, one, bias[0], activations="fp8") + grouped_linear(x, stack, ends, bias)

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    assert all(torch.equal(compiled(x[:m]), both(x[:m])) for m in (3, 6, 5))
    arguments = x.requires_grad_(), one.codes, one.scales, bias[0].clone(), None, "bf16"
    assert set(torch.library.opcheck(torch.ops.mxfp4_mm.linear, arguments).values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.parametrize("activations", MODES)
def test_a_captured_graph_follows_new_routing(activations):
    x, w, bias = (tensor.cuda() for tensor in case(70, 40, 96, experts=(5,)))
    stack, ends = MXFP4Weight.from_float(w), torch.zeros(5, dtype=torch.int32, device="cuda")
    grouped_linear(x, stack, ends, bias, activations=activations)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = grouped_linear(x, stack, ends, bias, activations=activations)
    for routing in ENDS.values():
        ends.copy_(torch.tensor(routing, dtype=torch.int32))
        graph.replay()
        assert torch.equal(result, grouped_linear(x, stack, ends, bias, activations=activations))


def test_a_weight_takes_each_checkpoint_shape_without_a_copy():
    stack = MXFP4Weight.from_float(case(1, 8, 70, experts=(3,))[1])
    assert stack.shape == (3, 8, 70) and stack.dequantize().shape == (3, 8, 70)
    for codes, scales in ((stack.codes, stack.scales), (stack.codes[1], stack.scales[1])):
        for blocks in (codes, codes.unflatten(-1, (3, 16)), codes.view(torch.float4_e2m1fn_x2)):
            again = MXFP4Weight.from_packed(blocks, scales, in_features=70)
            assert again.codes.data_ptr() == codes.data_ptr() and again.codes.shape == codes.shape


X, W, BIAS = case(4, 32, 64)
ONE, STACK = MXFP4Weight.from_float(W), MXFP4Weight.from_float(W[None])
MANY = MXFP4Weight(STACK.codes.expand(4097, -1, -1), STACK.scales.expand(4097, -1, -1), 64)
END = torch.tensor([4], dtype=torch.int32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linear(X, pack_weight(W)), "weight: expected an MXFP4Weight, got tuple"),
        (lambda: linear(X, STACK), "expected one matrix; grouped_linear takes a stack"),
        (lambda: linear(X[:, :63], ONE), r"x: expected shape \[..., 64\], got \[4, 63\]"),
        (lambda: linear(X.long(), ONE), "x: expected dtype"),
        (lambda: linear([1.0], ONE), "x: expected a torch.Tensor"),
        (lambda: linear(X, ONE, BIAS[:3]), r"bias: expected shape \[32\]"),
        (lambda: linear(X, ONE.to("meta")), "weight: expected device cpu"),
        (lambda: linear(X, ONE, activations="int8"), "expected one of bf16, fp8, mxfp4"),
        (lambda: linear(X, ONE, out=X), r"out: expected shape \[4, 32\]"),
        (lambda: grouped_linear(X, ONE, END), "weight: expected a stack"),
        (lambda: grouped_linear(X, STACK, END.long()), "ends: expected dtype torch.int32"),
        (lambda: grouped_linear(X, STACK, END.repeat(2)), r"ends: expected shape \[1\]"),
        (lambda: grouped_linear(X[None], STACK, END), r"x: expected shape \[M, 64\]"),
        (lambda: grouped_linear(X, MANY, END.repeat(4097)), "at most 4,096 experts, got 4,097"),
        (lambda: MXFP4Weight.from_float(W * math.inf), "expected finite weights"),
        (lambda: MXFP4Weight.from_packed(*pack_weight(W)), r"scales: expected shape \[32, 2\]"),
        (lambda: ONE.to(torch.float16), "expected a device"),
        (lambda: precompile([W]), "expected a model or an MXFP4Weight"),
        (lambda: MXFP4Linear(4, 4, activations="fp4"), "activations: expected one of"),
    ],
)
def test_bad_arguments_are_named(call, message):
    linear(X, ONE, BIAS), linear(X, ONE), grouped_linear(X, STACK, END)  # the checks are cached
    with pytest.raises(InputError, match=message):
        call()


def test_a_backend_without_these_kernels_says_so(monkeypatch):
    monkeypatch.setenv("MXFP4_BACKEND", "aiter")
    with pytest.raises(UnsupportedError, match="aiter backend has only the task's call"):
        linear(X, ONE)
