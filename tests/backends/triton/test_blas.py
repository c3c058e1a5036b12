"""The strategy that expands a weight for the BLAS, against float64."""

import pytest
import torch

pytest.importorskip("triton")

from mxfp4_mm import MXFP4Weight, linear, plan, precompile
from mxfp4_mm.backends.triton import blas
from mxfp4_mm.problem import Operation, Problem, Settings, Shape
from mxfp4_mm.target import target_of
from tests.backends.triton.test_kernels import interpreter, run  # noqa: F401
from tests.test_linear import assert_close, case, exact_linear


def in_three_parts(x, codes, scales, bias, activations):
    """The kernels run unchecked, since the interpreter has no binary."""
    from mxfp4_mm.backends.triton.expand import expand

    def unless_meta(call):
        return lambda *operands: None if operands[0].is_meta else call(*operands)

    operation = Operation(activations, bias is not None, layout="standard")
    shape, sizes = Shape(len(x), len(codes), x.shape[1]), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blas, "MOST_EXPANDED_BYTES", 2 * 48 * shape.k)
        noting = unless_meta(lambda *given: sizes.append(len(given[0])) or expand(*given))
        patch.setattr(blas, "checked_expand", lambda *arguments: noting)
        patch.setattr(blas, "checked", lambda call, *arguments: unless_meta(call))
        patch.setattr(blas, "_checked_rounding", blas._checked_rounding.__wrapped__)
        multiply = blas.bind_blas(Problem(shape, target_of(x.device), Settings(), operation))
    result = multiply(x, codes, scales, bias, None, None)
    assert [32 * size // shape.k for size in sizes] == [48, 48, 5]
    return result


@pytest.mark.parametrize("activations", ["bf16", "fp8", "mxfp4"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_weight_goes_in_bounded_parts(run, activations, has_bias):  # noqa: F811
    x, w, bias = case(9, 101, 160)
    weight, bias = MXFP4Weight.from_float(w), bias if has_bias else None
    result = run(in_three_parts, x, weight.codes, weight.scales, bias, activations)
    assert_close(result, exact_linear(x, w, bias, activations))


@pytest.mark.gpu
@pytest.mark.parametrize("activations", ["bf16", "fp8", "mxfp4"])
def test_a_route_reaches_it_and_precompile_covers_it(monkeypatch, activations):
    import triton

    monkeypatch.setenv("MXFP4_STRATEGY", "20-:expand-blas,fused")
    x, w, bias = case(33, 101, 352)
    given, compiled = (x.cuda(), MXFP4Weight.from_float(w).to("cuda"), bias.cuda()), []
    precompile(given[1], activations=activations, bias=True)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **job: compiled.append(job))
    linear(*given, activations=activations)  # The BLAS cannot start within a capture.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = linear(*given, activations=activations)
    graph.replay()
    assert plan(*given, activations=activations).strategy == "expand-blas" and not compiled
    assert_close(y, exact_linear(x, w, bias, activations))
