"""Strategies, routes and the tuning table serve every call."""

import json
import pickle
import subprocess
import sys
import warnings

import pytest
import torch

from mxfp4_mm import (
    InputError,
    MXFP4Linear,
    MXFP4Weight,
    Plan,
    Strategy,
    UnsupportedError,
    gemm,
    grouped_linear,
    linear,
    pack_weight,
    plan,
    register_strategy,
)
from mxfp4_mm.backends.torch.family import torch_linear
from mxfp4_mm.backends.triton.config import FusedConfig
from mxfp4_mm.problem import Operation, Problem, Shape, TuningKey
from mxfp4_mm.runtime import adapters
from mxfp4_mm.runtime.dispatch import plan_for
from mxfp4_mm.runtime.tuning_table import Tuned, TuningTable
from mxfp4_mm.runtime.variables import current_settings, forget_settings, tuning_table_path
from mxfp4_mm.target import MI355X
from tests.helpers import DEVICES, assert_right, operands
from tests.test_experts import Case, assert_rows_near
from tests.test_linear import MODES, assert_close, case, exact_linear

BF16 = Operation("bf16", layout="standard")
X, W, BIAS = case(300, 24, 70)
WEIGHT = MXFP4Weight.from_float(W)


@pytest.fixture
def mine():
    """A strategy for bf16 activations. Its list has each problem that it plans."""
    planned = []

    def run(x, codes, scales, bias=None, out=None, ends=None):
        assert x.ndim == 2 and x.is_contiguous() and x.data_ptr() % 16 == 0
        return torch_linear("bf16", x, codes, scales, bias, None, ends)  # which ignores `out`

    def plan_it(problem):
        planned.append(problem)
        return Plan("mine", "torch", f"up to {problem.shape.m}", run)

    accepts = lambda operation: operation.activations == "bf16" and operation.layout == "standard"  # noqa: E731
    register_strategy(Strategy("mine", "", lambda _: None, plan_it, accepts=accepts))
    return planned


def test_a_plugin_runs_linear_and_both_layers_and_leaves_the_rest_to_auto(mine, monkeypatch):
    monkeypatch.setenv("MXFP4_STRATEGY", "mine")
    expected, out = exact_linear(X, W, BIAS, "bf16"), X.new_empty(2, 150, 24)
    assert linear(X.view(2, 150, 70), WEIGHT, BIAS, out=out) is out
    assert_close(out.view(300, 24), expected)
    layer = MXFP4Linear.from_weight(WEIGHT, BIAS, activations="bf16")
    assert_close(layer(X.half()[:3]), exact_linear(X.half()[:3], W, BIAS, "bf16"))
    experts = Case("cpu")
    assert_rows_near(experts.layer(*(inputs := experts.inputs(2))), experts.exact(*inputs))
    assert [(str(each.shape), *each.operation[:6]) for each in mine] == [
        ("304x24x96", "bf16", True, 1, "standard", "bfloat16", False),
        ("3x24x96", "bf16", True, 1, "standard", "float16", False),
        ("6x128x96", "bf16", True, 5, "standard", "bfloat16", True),
        ("6x96x64", "bf16", True, 5, "standard", "bfloat16", True),
    ]
    assert plan(X, WEIGHT, activations="fp8").strategy == "fused"
    inputs = operands(4, 32, 256, device="cpu")
    assert_right(gemm(*inputs), *inputs)
    assert len(mine) == 4


def test_a_bucket_is_planned_once_and_ends_at_the_bounds_of_routes(mine, monkeypatch):
    monkeypatch.setenv("MXFP4_STRATEGY", "11-20:mine,37x32x128:mine")
    kernels = {m: plan(X[:m], WEIGHT) for m in range(1, 41)}
    assert {m: each.kernel for m, each in kernels.items() if each.strategy == "mine"} == {
        **dict.fromkeys(range(11, 17), "up to 16"),
        **dict.fromkeys(range(17, 21), "up to 20"),
        37: "up to 37",
    }
    mine.clear()
    for m in [*range(1, 41)] * 2:
        linear(X[:m], WEIGHT)
    assert [each.shape.m for each in mine] == [16, 20, 37]


def test_a_refusal_is_an_error_and_not_a_fallback(monkeypatch):
    register_strategy(Strategy("no", "", lambda _: "not today", len, operations=(BF16,)))
    monkeypatch.setenv("MXFP4_STRATEGY", "no")
    with pytest.raises(UnsupportedError, match=r"strategy no cannot run .*: not today"):
        linear(X, WEIGHT)


@pytest.mark.parametrize("strategy", ["auto", "asm"])
def test_only_a_named_strategy_shuffles_and_never_a_packed_weight(monkeypatch, strategy):
    monkeypatch.setenv("MXFP4_STRATEGY", strategy)
    shuffles, real = [], adapters.shuffle_padded
    monkeypatch.setattr(adapters, "shuffle_padded", lambda *two: shuffles.append(1) or real(*two))
    expected = exact_linear(X, W, BIAS, "mxfp4")
    assert_close(linear(X, WEIGHT.to_layout("shuffled"), BIAS, activations="mxfp4"), expected)
    assert not shuffles
    assert_close(linear(X, WEIGHT, BIAS, activations="mxfp4"), expected)
    assert len(shuffles) == (strategy == "asm")


def test_on_an_mi355x_auto_keeps_a_standard_weight_in_our_kernel_at_large_m():
    pytest.importorskip("triton")
    problem = Problem(Shape(4096, 4096, 4096), MI355X, current_settings())
    assert plan_for(problem, "auto").strategy == "default"
    chosen = plan_for(problem._replace(operation=Operation(layout="standard")), "auto")
    assert (chosen.strategy, chosen.backend) == ("fused", "triton")


def test_tuned_choices_serve_the_values_of_m_between_them_with_or_without_a_bias():
    pytest.importorskip("triton")
    for m, width in ((4, 64), (20, 128), (22, 32), (128, 256)):
        key = TuningKey("gfx950", 256, "triton", Shape(m, 100, 96), BF16)
        TuningTable(tuning_table_path()).save_config(
            key, Tuned(FusedConfig(16, width, 512, 4, 2), 1)
        )
    forget_settings()

    def width(m, operation=BF16, n=100):
        problem = Problem(Shape(m, n, 96), MI355X, current_settings(), operation)
        _, columns, depth = plan_for(problem, "auto").kernel.split("x")
        return int(columns) if depth == "512" else None

    widths = {m: width(m) for m in (1, 2, 4, 5, 17, 20, 21, 40, 128, 256, 257)}
    assert [*widths.values()] == [None, 64, 64, 128, 128, 128, 32, 256, 256, 256, None]
    assert width(20, BF16._replace(bias=True)) == 128
    assert width(20, BF16._replace(dtype="float16")) is width(20, n=101) is None
    stored = json.loads(tuning_table_path().read_text())
    assert (stored["entries"], stored["extras"]["entries"]) == ([], [])  # which old releases parse


def test_a_measured_winner_serves_a_layer(mine):
    key = TuningKey("cpu", 0, "any", Shape(16, 24, 96), BF16)
    TuningTable(tuning_table_path()).save_winner(key, Tuned("mine", 1.0))
    forget_settings()
    assert [plan(X[:m], WEIGHT, BIAS).strategy for m in (1, 12, 40)] == ["fused", "mine", "fused"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("activations", MODES)
@pytest.mark.parametrize(("n", "k"), [(24, 70), (256, 256)])
def test_a_shuffled_weight_gives_the_same_result_and_gradient(device, activations, n, k):
    x, w, bias = case(5, n, k)
    weight = MXFP4Weight.from_float(w).to_layout("shuffled").to(device)
    assert weight.shape == (n, k) and weight.layout == "shuffled"
    expected, given = exact_linear(x, w, bias, activations), (x.to(device), weight, bias.to(device))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert_close(linear(*given, activations=activations), expected)
    assert any("each call copies it" in str(each) for each in seen) == (activations != "mxfp4")
    with warnings.catch_warnings(action="ignore"):
        assert_close(
            linear(*given, activations=activations, out=given[0].new_empty(5, n)), expected
        )
        if device == "cpu":
            linear(x.requires_grad_(), *given[1:], activations=activations).sum().backward()
            assert_close(x.grad, weight.dequantize().double().sum(0).expand(5, k))


def test_a_shuffled_weight_is_the_tasks_and_is_saved_as_standard():
    w = case(1, 32, 128)[1]
    standard = MXFP4Weight.from_float(w)
    shuffled = standard.to_layout("shuffled")
    assert all(map(torch.equal, (shuffled.codes, shuffled.scales), pack_weight(w)))
    assert torch.equal(shuffled.__getstate__()["codes"], standard.codes)
    assert torch.equal(pickle.loads(pickle.dumps(shuffled)).codes, shuffled.codes)
    stack = MXFP4Weight.from_float(w[None])
    for call, message in (
        (lambda: standard.to_layout("tiled"), "layout: expected one of"),
        (lambda: stack.to_layout("shuffled"), "no kernel reads a shuffled stack"),
        (lambda: grouped_linear(w, shuffled, torch.tensor([1]).int()), "expected a stack"),
        (lambda: linear(X, WEIGHT.to_layout("shuffled"), BIAS[:3]), r"bias: expected shape \[24\]"),
    ):
        with pytest.raises(InputError, match=message):
            call()


def test_a_shuffled_layer_saves_loads_pickles_and_compiles_as_a_standard_one():
    plain = MXFP4Linear.from_weight(WEIGHT, BIAS)
    layer = MXFP4Linear(70, 24).to_layout("shuffled")
    own = layer.weight, layer.weight_scale
    layer.load_state_dict(plain.state_dict())
    assert layer.weight is own[0] and layer.weight_scale is own[1]  # which a graph may hold
    torch.testing.assert_close(layer.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert torch.equal(layer.__getstate__()["_parameters"]["weight"], plain.weight)
    copied = pickle.loads(pickle.dumps(layer))
    assert copied.mxfp4_weight.layout == layer.mxfp4_weight.layout == "shuffled"
    for each in (layer, copied, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        assert_close(each(X), exact_linear(X, W, BIAS, "mxfp4"))


def test_the_bias_may_change_its_dtype_between_calls(mine, monkeypatch):
    seen, real = [], torch_linear
    monkeypatch.setenv("MXFP4_STRATEGY", "mine")
    monkeypatch.setitem(globals(), "torch_linear", lambda *a: seen.append(a[4].dtype) or real(*a))
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.bfloat16):
        linear(X, WEIGHT, BIAS.to(dtype))
    assert seen == [torch.bfloat16] * 4


def test_no_kernel_is_given_more_rows_than_it_can_index(mine, monkeypatch):
    seen, real = [], torch_linear
    monkeypatch.setenv("MXFP4_STRATEGY", "mine")
    monkeypatch.setattr("mxfp4_mm.runtime.dispatch.MAX_ELEMENTS", 16 * 128)
    monkeypatch.setitem(globals(), "torch_linear", lambda *a: seen.append(len(a[1])) or real(*a))
    linear(X[:1].repeat(40, 1), WEIGHT)
    assert seen == [16, 16, 8]


def test_importing_the_package_hooks_no_module():
    code = (
        "import mxfp4_mm, torch.nn.modules.module as m; print(*m._global_module_registration_hooks)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"
