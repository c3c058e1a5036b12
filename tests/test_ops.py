"""The public function: its arguments, its operator, and long use."""

import gc

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from mxfp4_mm import InputError, UnsupportedError, gemm
from mxfp4_mm.problem import Plan
from mxfp4_mm.runtime import binding
from tests.helpers import DEVICES, GPU_STRATEGIES, assert_right, operands


@pytest.mark.parametrize("device", DEVICES)
def test_any_leading_shape_strides_and_alignment(device):
    a, *weight = operands(6, 48, 128, device=device)
    expected = gemm(a, *weight)
    assert_right(expected, a, *weight)

    def unaligned(t):
        return torch.cat((t.new_zeros(1), t.flatten()))[1:].view(t.shape)

    assert torch.equal(gemm(a.view(2, 3, 128), *weight), expected.view(2, 3, 48))
    assert torch.equal(gemm(a[4], *weight), expected[4])
    assert torch.equal(gemm(*(t.T.contiguous().T for t in (a, *weight))), expected)
    assert torch.equal(gemm(*map(unaligned, (a, *weight))), expected)
    dtypes = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
    typed = [t.T.contiguous().T.view(dtype) for t, dtype in zip(weight, dtypes, strict=True)]
    assert torch.equal(gemm(a, *typed), expected)
    assert gemm(a[:0], *weight).shape == (0, 48)
    assert gemm(a.view(2, 3, 128)[:, :0], *weight).shape == (2, 0, 48)
    wide = a.new_zeros(6, 96)
    out = wide[:, ::2]
    assert gemm(a, *weight, out=out) is out
    assert torch.equal(out, expected) and not wide[:, 1::2].any()


A, B, S = operands(4, 32, 128, device="cpu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": A.float()}, "a: expected dtype torch.bfloat16, got torch.float32"),
        ({"a": None}, "a: expected a torch.Tensor, got NoneType"),
        ({"a": A[0, 0]}, r"a: expected shape \[..., 128\] .* got \[\]"),
        ({"a": A[:, :64]}, r"a: expected shape \[..., 128\] .* got \[4, 64\]"),
        ({"b_shuffle": B.to(torch.int8)}, "b_shuffle: expected dtype .* got torch.int8"),
        ({"b_shuffle": B[None]}, "b_shuffle: expected 2 dimensions"),
        ({"b_shuffle": B[:24]}, "multiple of 16, got N = 24"),
        ({"b_shuffle": B[:, :48]}, "multiple of 64, got K = 96"),
        ({"b_shuffle": B.to("meta")}, "b_shuffle: expected device cpu, like a, got meta"),
        (
            {"b_scale_sh": S[:32, :4]},
            r"b_scale_sh: expected the padded.* \[256, 8\].* got \[32, 4\]",
        ),
        ({"out": A}, r"out: expected shape \[4, 32\] on cpu, got \[4, 128\]"),
        ({"out": torch.empty(4, 32)}, "out: expected dtype"),
        (
            {"strategy": "fast"},
            "expected one of default, asm, csv, graph, fused, expand-blas, auto, got 'fast'",
        ),
        ({"a": A[:1].expand(2**24, 128)}, r"A to have fewer than 2\^31 elements"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(InputError, match=message):
        gemm(**{"a": A, "b_shuffle": B, "b_scale_sh": S} | change)


@pytest.mark.parametrize("device", DEVICES)
def test_opcheck(device):
    a, *weight = operands(6, 48, 128, device=device)
    report = torch.library.opcheck(torch.ops.mxfp4_mm.gemm, (a.view(2, 3, 128), *weight))
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("device", DEVICES)
def test_compiles_as_one_graph(device):
    def doubled(a, b, s, out):
        return gemm(a, b, s.view(torch.float8_e8m0fnu), strategy="Auto", out=out) * 2

    compiled = torch.compile(
        doubled, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for m in (3, 6, 7):
        inputs = operands(m, 48, 128, device=device)
        out = inputs[0].new_empty(m, 48)
        assert torch.equal(compiled(*inputs, out), out * 2)
        assert_right(out, *inputs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [1e-4, 300])
def test_autocast_and_a_lazy_negation_change_nothing(device, dtype, size):
    a, *weight = operands(4, 64, 512, device=device)
    a *= size
    with torch.autocast(device, dtype):
        result = gemm(torch._neg_view(a), *weight)
    assert torch.equal(result, -gemm(a, *weight))


@pytest.mark.parametrize("device", DEVICES)
def test_function_transforms_work_or_refuse(device):
    a, *weight = operands(6, 48, 128, device=device)
    batched = torch.func.vmap(lambda a: gemm(a, *weight), in_dims=1)(a.view(2, 3, 128))
    assert torch.equal(batched, gemm(a, *weight).view(2, 3, 48).transpose(0, 1))
    with pytest.raises(UnsupportedError, match="no gradient"):
        torch.func.grad(lambda a: gemm(a, *weight).sum())(a)
    with pytest.raises(UnsupportedError, match="no gradient"):
        torch.func.jvp(lambda a: gemm(a, *weight), (a,), (a,))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(UnsupportedError):
        gemm(torch.autograd.forward_ad.make_dual(a, a), *weight)


def test_a_gradient_is_refused_when_it_is_asked_for():
    result = gemm(A.clone().requires_grad_(), B, S)
    assert_right(result.detach(), A, B, S)
    with pytest.raises(UnsupportedError, match="inference only"):
        result.sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 2112, 7168), (64, 256, 2048), (600, 256, 2048)], ids=str)
@pytest.mark.parametrize("strategy", ["default", "graph", "fused"])
def test_replay_of_a_callers_graph(strategy, shape):
    inputs = operands(*shape)
    gemm(*inputs, strategy=strategy)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = gemm(*inputs, strategy=strategy)
    for seed in (1, 2):
        for tensor, new in zip(inputs, operands(*shape, seed), strict=True):
            tensor.copy_(new)
        for _ in range(20):
            graph.replay()
        assert_right(result, *inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", GPU_STRATEGIES)
def test_inference_mode_on_and_off(strategy):
    inputs = operands(6, 48, 256)
    with torch.inference_mode():
        first = gemm(*inputs, strategy=strategy)
    assert torch.equal(gemm(*inputs, strategy=strategy), first)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_ten_thousand_calls_over_200_shapes_leave_nothing_behind(device):
    weights = [operands(1, n, 64, device=device)[1:] for n in (16, 32)]
    a = operands(100, 16, 64, device=device)[0]

    def held_after(rounds):
        for _ in range(rounds):
            for weight in weights:
                for m in range(1, 101):
                    gemm(a[:m], *weight)
        gc.collect()
        memory = torch.cuda.memory_allocated() if device == "cuda" else 0
        return len(gc.get_objects()), memory

    objects, *rest = held_after(1)
    later_objects, *later_rest = held_after(49)
    assert later_rest == rest
    assert later_objects - objects < 200


def test_thousands_of_values_of_m_are_each_planned_once(monkeypatch):
    planned = []
    plan = Plan("mine", "", "", lambda a, *others: a)
    monkeypatch.setattr(
        binding, "plan_problem", lambda problem, _: planned.append(problem[0].m) or plan
    )
    a, *weight = operands(8192, 32, 64, device="cpu")
    for m in [*range(1, 8193)] * 2:
        gemm(a[:m], *weight)
    assert planned == [*range(1, 8193)]


def test_the_cpu_path_never_holds_all_the_weights_in_float32():
    n, k = 16384, 2048
    a = torch.ones(4, k, dtype=torch.bfloat16)
    weight = a.new_full((n, k // 2), 0x22, dtype=torch.uint8)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        assert (gemm(a, weight, weight.new_full((n, k // 32), 120)) == k / 128).all()
    assert max(event.cpu_memory_usage for event in trace.events()) <= n * k
