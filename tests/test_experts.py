"""`MXFP4Experts` against a loop in float64, and as torch expects a layer to behave."""

import copy
import pickle

import pytest
import torch
from torch.nn import functional

from mxfp4_mm import InputError, MXFP4Experts, MXFP4Weight, Swiglu, precompile
from mxfp4_mm import experts as experts_module
from mxfp4_mm.ops.moe import sort_rows, sum_rows
from tests.helpers import DEVICES
from tests.test_linear import MODES, exact_rounding

EXPERTS, HIDDEN, INNER = 5, 96, 64
GPT_OSS = Swiglu(1.702, 1.5, 1.0, interleaved=True)


def gpt_oss_gate(y):
    gate, up = y[::2].clamp(max=1.5), y[1::2].clamp(-1.5, 1.5)
    return (up + 1) * gate / (1 + (-1.702 * gate).exp())


# What the layer is given, the same for one row in plain torch, and the rows of `up` for each unit.
GATES = {
    "gpt-oss": (GPT_OSS, gpt_oss_gate, 2),
    "silu": (Swiglu(), lambda y: functional.silu(y[: len(y) // 2]) * y[len(y) // 2 :], 2),
    "no gate": (torch.nn.GELU(), functional.gelu, 1),
}


class Case:
    def __init__(self, device, gate="gpt-oss", activations="bf16", sizes=(HIDDEN, INNER)):
        torch.manual_seed(0)
        (self.hidden, inner), (act_fn, self.gate, width) = sizes, GATES[gate]
        shapes = (EXPERTS, width * inner, self.hidden), (EXPERTS, self.hidden, inner)
        stacks = [torch.randn(shape) / 8 for shape in shapes]
        self.biases = [torch.randn(shape[:2]).bfloat16() for shape in shapes]
        self.stacks = [[exact_rounding(w, "mxfp4") for w in stack] for stack in stacks]
        weights = map(MXFP4Weight.from_float, stacks)
        self.layer = MXFP4Experts(*weights, *self.biases, act_fn=act_fn, activations=activations)
        self.layer.to(device)
        self.device = device

    def inputs(self, tokens, dtype=torch.bfloat16):
        weights, index = torch.rand(tokens, EXPERTS).topk(3)
        return [
            t.to(self.device) for t in (torch.randn(tokens, self.hidden).to(dtype), index, weights)
        ]

    def exact(self, x, index, weights, rounded=lambda row: row):
        def product(row, which, expert):
            return self.stacks[which][expert] @ rounded(row) + self.biases[which][expert]

        x, weights = x.cpu().double(), weights.cpu().double()
        rows = [
            sum(
                (
                    weight * product(self.gate(product(row, 0, expert)), 1, expert)
                    for expert, weight in zip(chosen, shares, strict=True)
                    if 0 <= expert < EXPERTS
                ),
                torch.zeros_like(row),
            )
            for row, chosen, shares in zip(x, index.tolist(), weights, strict=True)
        ]
        return torch.stack(rows)


def assert_rows_near(result, exact):
    """Four roundings to bf16, of up to 0.4% each, lie between a row and its result."""
    assert ((result.cpu().double() - exact).norm(dim=1) <= 0.01 * exact.norm(dim=1)).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize(
    ("tokens", "dtype", "sizes"),
    [
        (1, torch.bfloat16, (HIDDEN, INNER)),
        (90, torch.bfloat16, (HIDDEN, INNER)),
        (7, torch.float16, (HIDDEN, INNER)),
        (7, torch.float32, (50, 37)),
    ],
)
def test_the_result_is_that_of_a_loop(device, gate, tokens, dtype, sizes):
    case = Case(device, gate, sizes=sizes)
    y = case.layer(*(inputs := case.inputs(tokens, dtype)))
    assert y.dtype is dtype
    assert_rows_near(y, case.exact(*inputs))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("activations", MODES[1:])
def test_both_products_round_their_inputs(device, activations):
    case = Case(device, "no gate", activations)
    case.layer.act_fn, case.gate = torch.nn.Identity(), lambda y: y
    inputs = case.inputs(40)
    exact = case.exact(*inputs, lambda row: exact_rounding(row.bfloat16(), activations))
    # A sum that lands beside a tie may round the other way, so a few rows may be further off.
    errors = (case.layer(*inputs).cpu() - exact).norm(dim=1) / exact.norm(dim=1)
    assert errors.median() < 0.01 and errors.max() < 0.1


@pytest.mark.parametrize("device", DEVICES)
def test_strays_add_nothing_and_views_and_empty_inputs_are_taken(device):
    case = Case(device)
    x, index, weights = case.inputs(8)
    index[0], index[2, 1], index[4, 0] = EXPERTS, -1, 2**40
    views = x[::2], index[::2, :2], weights[::2, :2]
    assert_rows_near(case.layer(*views), case.exact(*views))
    assert case.layer(x[:0], index[:0], weights[:0]).shape == (0, HIDDEN)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("has_gradient", [False, True])
def test_padding_adds_nothing_whatever_it_holds(device, has_gradient):
    case = Case(device)
    x, index, weights = case.inputs(4)
    index[1], index[2, 0] = -1, EXPERTS
    x[1], weights[1], weights[2, 0] = torch.nan, torch.nan, torch.inf
    y = case.layer(x.requires_grad_(has_gradient), index, weights.requires_grad_(has_gradient))
    assert_rows_near(y, case.exact(x, index, weights))
    assert not y[1].any()
    if has_gradient:
        y.sum().backward()
        assert x.grad.isfinite().all() and not x.grad[1].any() and not weights.grad[1].any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("gate", ["gpt-oss", "silu"])
@pytest.mark.parametrize("shape", [(8,), (2, 6, 8), (2, 1, 3, 8), (0, 8), (3, 0)], ids=str)
def test_swiglu_splits_the_last_axis(device, gate, shape):
    swiglu, of_one_row, _ = GATES[gate]
    x = torch.randn(shape)
    exact = of_one_row(x.movedim(-1, 0)).movedim(0, -1)
    torch.testing.assert_close(swiglu(x.to(device)).cpu(), exact)
    torch.testing.assert_close(
        torch.ops.mxfp4_mm.swiglu(x.to(device), *vars(swiglu).values()).cpu(), exact
    )


def test_more_tokens_than_a_product_takes_go_in_pieces(monkeypatch):
    case = Case("cpu")
    for module in ("mxfp4_mm.runtime.dispatch", experts_module.__name__):
        monkeypatch.setattr(f"{module}.MAX_ELEMENTS", 2 * HIDDEN * INNER)
    assert_rows_near(case.layer(*(inputs := case.inputs(70))), case.exact(*inputs))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("which", [0, 2])
def test_the_input_and_the_routing_weights_get_gradients(device, which):
    case = Case(device, "silu")
    inputs, gradient = case.inputs(6, torch.float32), torch.randn(6, HIDDEN)
    inputs[1][0, 0] = EXPERTS
    inputs[which].requires_grad_()
    (ours,) = torch.autograd.grad(case.layer(*inputs), inputs[which], gradient.to(device))
    (exact,) = torch.autograd.grad(case.exact(*inputs), inputs[which], gradient.double())
    assert (ours - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_computes_in_its_type_and_returns_the_inputs(device):
    case = Case(device)
    x, *routing = case.inputs(5, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        y = case.layer(x, *routing)
    assert y.dtype is torch.float32 and torch.equal(y, case.layer(x.bfloat16(), *routing).float())


def test_it_is_saved_copied_and_cast_as_any_layer():
    case = Case("cpu")
    layer, inputs = case.layer, case.inputs(4)
    state, y = layer.state_dict(), layer(*inputs)
    assert all(state[n].data_ptr() == p.data_ptr() for n, p in layer.named_parameters())
    empty = copy.deepcopy(layer).to("meta").to_empty(device="cpu")
    empty.load_state_dict(state)
    for other in (empty, pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer).float()):
        assert torch.equal(other(*inputs), y)
    with pytest.raises(RuntimeError, match=r"down_proj: expected torch\.uint8, got torch\.float32"):
        layer.load_state_dict(state | {"down_proj": state["down_proj"].float()})
    layer.down_proj_scales.data += 1  # the kernels read this very tensor
    assert not torch.equal(layer(*inputs), y)


def test_bad_arguments_are_named():
    case = Case("cpu")
    (x, index, weights), (up, down) = case.inputs(4), case.layer.mxfp4_weights
    operators = torch.ops.mxfp4_mm
    for call, message in (
        (lambda: case.layer(x[:, :64], index, weights), r"hidden_states: .* \[tokens, 96\]"),
        (lambda: case.layer(x, index[:3], weights[:3]), r"one shape \[4, choices\]"),
        (lambda: case.layer(x, index, weights[:, :1]), r"one shape \[4, choices\]"),
        (lambda: case.layer(x, weights, index), "top_k_index: expected dtype"),
        (lambda: case.layer(x, index.to("meta"), weights), "expected device cpu"),
        (lambda: MXFP4Experts(down, down), r"up: expected shape \[5, 128, 96\]"),
        (lambda: MXFP4Experts(up.codes, down), "up: expected a stack"),
        (lambda: MXFP4Experts(up, down, case.biases[1]), "gate_up_proj_bias: expected shape"),
        (lambda: MXFP4Experts(up, down, act_fn="silu"), "act_fn: expected"),
        (
            lambda: MXFP4Experts(up, down, act_fn=lambda y: y[1:, :64])(x, index, weights),
            "a result",
        ),
        (lambda: Swiglu()(x[:, :5]), r"rows: expected shape \[..., 2 I\], got \[4, 5\]"),
        (lambda: Swiglu()(x[0, 0]), "rows: expected shape"),
        (lambda: Swiglu()(index), "rows: expected dtype"),
        (lambda: operators.swiglu(x[:, :5], 1, None, 0, True), "rows: expected shape"),
        (lambda: operators.sort_rows(x, index[:3], 5), r"index: expected shape \[4, choices\]"),
        (lambda: operators.sort_rows(x[None], index, 5), r"x: expected shape \[tokens, K\]"),
        (lambda: operators.sum_rows(x, index, weights[:, :1]), r"weights: .* shape \[4, 3\]"),
        (lambda: operators.linear_backward(x, up.codes, up.scales, None, 96), "does not fit"),
        (lambda: Swiglu(limit=0), "limit: expected a positive"),
        (lambda: Swiglu(alpha=None), "alpha: expected a finite"),
    ):
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize("device", DEVICES)
def test_it_compiles_with_no_graph_break_for_any_number_of_tokens(device):
    case = Case(device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(case.layer, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (7, 100):
        assert torch.equal(compiled(*(inputs := case.inputs(tokens))), case.layer(*inputs))


def test_on_a_gpu_each_step_traces_to_an_operator_with_its_twins_shapes():
    from torch._subclasses import FakeTensorMode
    from torch.utils._python_dispatch import TorchDispatchMode

    def traced(device):
        calls = []

        class Recorder(TorchDispatchMode):
            def __torch_dispatch__(self, operator, types, arguments=(), options=None):
                if operator.namespace != "prim":
                    calls.append(operator.name())
                return operator(*arguments, **options or {})

        with FakeTensorMode():
            x, index = torch.empty(7, 96, device=device), torch.empty(7, 3, device=device).long()
            weights = torch.empty(7, 3, device=device)
            with Recorder():
                rows, ends, places = sort_rows(x, index, 5)
                results = rows, ends, places, GPT_OSS(rows), sum_rows(rows, places, weights, ends)
        return calls, [(each.shape, each.dtype) for each in results]

    calls, results = traced("cuda")
    assert calls == ["mxfp4_mm::sort_rows", "mxfp4_mm::swiglu", "mxfp4_mm::sum_routed_rows"]
    assert results == traced("cpu")[1]


def test_the_first_half_is_one_operator_that_torch_can_trace():
    case = Case("cpu")
    x, index, _ = case.inputs(7)
    operands = x, index, *case.layer._operands(0), "bf16", *GPT_OSS.epilogue
    torch.library.opcheck(torch.ops.mxfp4_mm.gated_rows, operands)
    results = torch.ops.mxfp4_mm.gated_rows(*operands)
    assert all(map(torch.equal, results, case.layer._first_half(x, index)))


@pytest.mark.gpu
@pytest.mark.parametrize("activations", MODES)
@pytest.mark.parametrize("tokens", [1, 32, 1500])
def test_a_graph_follows_new_routing_and_repeats_bit_for_bit(activations, tokens):
    case = Case("cuda", activations=activations)
    case.layer(*(held := case.inputs(tokens)))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = case.layer(case.layer(*held), *held[1:])
    for _ in range(3):
        for into, new in zip(held, case.inputs(tokens), strict=True):
            into.copy_(new)
        eager = case.layer(case.layer(*held), *held[1:])
        for _ in range(10):
            y.fill_(torch.nan)
            graph.replay()
            assert torch.equal(y, eager)


@pytest.mark.gpu
def test_after_precompile_no_number_of_tokens_compiles(monkeypatch):
    import triton

    case, compiled = Case("cuda", sizes=(160, 96)), []
    precompile(case.layer)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **job: compiled.append(job))
    for tokens in (1, 16, 85, 86, 2000):
        x, index, weights = case.inputs(tokens)
        case.layer(x, index, weights), case.layer(x, index, weights.bfloat16())
    assert not compiled


def test_precompile_is_told_of_both_products():
    problems = Case("cpu", activations="fp8").layer.problems(torch.float16)
    operation = "fp8", True, EXPERTS, "standard", "float16", True, None
    assert [(p.shape[1:], p.operation) for p in problems] == [
        ((128, 96), operation),
        ((96, 64), operation),
    ]


@pytest.mark.parametrize("which", [0, 2], ids=["rows", "weights"])
def test_on_a_gpu_a_step_that_needs_a_gradient_runs_its_twin(monkeypatch, which):
    """The kernels and their operators have none."""
    from torch._subclasses import FakeTensorMode

    monkeypatch.setattr("mxfp4_mm.backends.torch.experts.sum_rows", lambda *tensors: "twin")
    with FakeTensorMode():
        kinds = (torch.float32, torch.int32, torch.float32)
        tensors = [torch.empty(3, 3, dtype=dtype, device="cuda") for dtype in kinds]
        ends = torch.empty(2, dtype=torch.int32, device="cuda")
        assert sum_rows(*tensors, ends) != "twin"
        tensors[which].requires_grad_()
        assert sum_rows(*tensors, ends) == "twin"
