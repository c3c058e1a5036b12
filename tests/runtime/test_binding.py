"""A binding serves only calls that a new one would treat alike."""

import gc
import weakref
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from mxfp4_mm import (
    InputError,
    MXFP4Linear,
    MXFP4Weight,
    UnsupportedError,
    gemm,
    grouped_linear,
    linear,
    pack_weight,
)
from submission import custom_kernel
from tests.helpers import DEVICES
from tests.test_experts import Case

EYE = MXFP4Weight.from_float(torch.eye(32))


@pytest.fixture
def x():
    """Rows whose call is known already."""
    rows = torch.randn(4, 32).bfloat16()
    linear(rows, EYE)
    return rows


@pytest.mark.parametrize("device", DEVICES)
def test_other_rows_and_other_weights_of_the_kind_skip_the_checks(device, monkeypatch):
    x, bias = torch.randn(2, 5, 32, device=device).bfloat16(), torch.ones(32, device=device)
    linear(x, EYE.to(device), bias)
    monkeypatch.delattr("mxfp4_mm.runtime.binding.check_linear")
    twice = MXFP4Weight.from_float(2 * torch.eye(32, device=device))
    assert torch.equal(linear(x[1:, :3], twice, bias * 0), 2 * x[1:, :3])


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_that_a_kernel_cannot_read_as_they_are_still_get_copied(device):
    x, eye = torch.randn(4, 32, device=device).bfloat16(), EYE.to(device)
    zeros, codes = x.new_zeros(33), eye.codes.new_empty(32 * 16 + 1)[1:].view(32, 16)
    linear(x, eye, zeros[:32])
    for rows in (x.T.contiguous().T, torch._neg_view(-x), torch.cat((zeros[:1], x.flatten()))[1:]):
        for _ in range(2):
            assert torch.equal(linear(rows.view(4, 32), eye, zeros[:32]), x)
    assert torch.equal(
        linear(x, MXFP4Weight(codes.copy_(eye.codes), eye.scales, 32), zeros[:32]), x
    )
    assert torch.equal(linear(x, eye, zeros[1:]), x)
    assert linear(x[:0], eye, zeros[:32]).shape == (0, 32)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("moved", ["x", "codes", "scales", "bias", "ends"])
def test_an_operand_may_begin_at_any_address(device, moved):
    x, eye = torch.randn(80, 512).bfloat16(), MXFP4Weight.from_float(torch.eye(512)[None])
    bias, ends = torch.ones(1, 512).bfloat16(), torch.tensor([80], dtype=torch.int32)
    given = {"x": x, "codes": eye.codes, "scales": eye.scales, "bias": bias, "ends": ends}
    given = {name: tensor.to(device) for name, tensor in given.items()}
    flat = given[moved].flatten()
    given[moved] = torch.cat((flat[:1], flat))[1:].view_as(given[moved])
    stack = MXFP4Weight(given["codes"], given["scales"], 512)
    for _ in range(2):
        y = grouped_linear(given["x"], stack, given["ends"], given["bias"])
        assert torch.equal(y.cpu(), x + 1)


def test_autograd_still_sees_the_call(x):
    """Only our own rule gives the rounding to MXFP4 a derivative."""
    leaf, call = x.clone().requires_grad_(), partial(linear, weight=EYE, activations="mxfp4")
    with torch.no_grad():
        call(leaf)
    call(leaf).backward(3 * x)
    assert torch.equal(leaf.grad, 3 * x)
    call(x)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(call(forward_ad.make_dual(x, 2 * x))).tangent
    assert torch.equal(tangent, 2 * x)


def test_a_dispatch_mode_still_sees_the_call(x):
    costs = {torch.ops.mxfp4_mm.linear: lambda *shapes, **more: 7}
    with FlopCounterMode(display=False, custom_mapping=costs) as counter:
        linear(x, EYE)
    assert counter.get_total_flops() == 7


def calls_on(device):
    """Each public call, as a function of x `[4, 64]`."""
    w, experts = torch.randn(64, 64, device=device).bfloat16(), Case(device, sizes=(64, 32))
    one, stack, packed = MXFP4Weight.from_float(w), MXFP4Weight.from_float(w[None]), pack_weight(w)
    ends, routing = torch.tensor([4], device=device).int(), experts.inputs(4)[1:]
    layer = MXFP4Linear.from_weight(one)
    return {
        "gemm": lambda x: gemm(x, *packed),
        "custom_kernel": lambda x: custom_kernel((x, w, None, *packed)),
        "linear": lambda x: linear(x, one),
        "linear into out": lambda x: linear(x, one, out=torch.empty_like(x)),
        "grouped_linear": lambda x: grouped_linear(x, stack, ends),
        "layer": lambda x: layer(x),
        "experts": lambda x: experts.layer(x, *routing),
    }


TRACERS = {
    "make_fx": lambda call, x: make_fx(call)(x),
    "before dispatch": lambda call, x: make_fx(call, pre_dispatch=True)(x),
    "jit": lambda call, x: torch.jit.trace(call, x, check_trace=False),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_made_after_a_call_holds_the_product(device, tracer):
    x, other = torch.randn(2, 4, 64, device=device).bfloat16()
    for name, call in calls_on(device).items():
        if (name, tracer) != ("layer", "jit"):  # which takes no parameters from a closure
            call(x)
            traced = TRACERS[tracer](call, x)
            assert "mxfp4_mm" in traced.code and torch.equal(traced(other), call(other)), name


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [TorchFunctionMode, TorchDispatchMode])
def test_a_mode_entered_after_a_call_sees_the_operator(device, kind):
    class Recorder(kind):
        def record(self, function, types, arguments=(), options=None):
            seen.append(str(function))
            return function(*arguments, **options or {})

        __torch_function__ = __torch_dispatch__ = record

    x = torch.randn(4, 64, device=device).bfloat16()
    for name, call in calls_on(device).items():
        seen, expected = [], call(x)
        with Recorder():
            assert torch.equal(call(x), expected)
        assert {"mxfp4_mm.gemm.default", "mxfp4_mm.linear.default"} & set(seen), name


def test_a_subclass_of_tensor_among_the_other_operands_sees_the_operator(x):
    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), options=None):
            seen.append(function)
            return super().__torch_function__(function, types, arguments, options)

    seen = []
    linear(x, MXFP4Weight(EYE.codes.as_subclass(Watched), EYE.scales, 32))
    assert torch.ops.mxfp4_mm.linear.default in seen


def test_a_default_device_keeps_the_short_way(x, monkeypatch):
    monkeypatch.delattr("mxfp4_mm.ops.linear.linear_op")
    with torch.device("cpu"):
        assert torch.equal(linear(x, EYE), x)


def test_tracing_with_symbolic_sizes_sees_the_call(x):
    def call(x, codes, scales):
        return linear(x, MXFP4Weight(codes, scales, 32))

    graph = make_fx(call, tracing_mode="symbolic")(x, EYE.codes, EYE.scales)
    assert "mxfp4_mm.linear" in graph.code


def test_a_changed_variable_is_seen(x, monkeypatch):
    monkeypatch.setenv("MXFP4_BACKEND", "aiter")
    with pytest.raises(UnsupportedError):
        linear(x, EYE)


def test_a_layer_whose_parameters_change_shape_is_checked_again(x):
    layer = MXFP4Linear.from_weight(EYE, x[0], activations="bf16")
    layer(x)
    layer.bias.data = layer.bias.data[:1]
    with pytest.raises(InputError, match="bias: expected shape"):
        layer(x)


def test_ends_are_not_taken_for_a_bias(x):
    stack, ends = MXFP4Weight.from_float(torch.eye(32)[None]), torch.tensor([4], dtype=torch.int32)
    grouped_linear(x, stack, ends)
    with pytest.raises(InputError, match="expected one matrix"):
        linear(x, stack, ends)


def test_no_tensor_is_kept():
    x, weight = torch.ones(3, 160), MXFP4Weight.from_float(torch.ones(7, 160))
    linear(x, weight)
    references = [weakref.ref(tensor) for tensor in (x, weight.codes, weight.scales)]
    del x, weight
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
