"""`linear`'s kernels, on a GPU and in the interpreter, where they stand in for an A100's."""

import math
import os
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

from mxfp4_mm import InputError, MXFP4Weight, grouped_linear, linear, plan
from mxfp4_mm.backends.triton.config import FusedConfig, default_linear_config
from mxfp4_mm.backends.triton.family import bind
from mxfp4_mm.backends.triton.gemm import tl_own_tile
from mxfp4_mm.problem import Operation, Problem, Settings
from mxfp4_mm.runtime import machine
from mxfp4_mm.shapes import Shape
from mxfp4_mm.target import MI355X, Target, target_of
from tests.backends.triton.test_kernels import interpreter, run  # noqa: F401
from tests.test_linear import (
    MODES,
    assert_close,
    case,
    exact_grouped_linear,
    exact_linear,
    exact_rounding,
)

# N, K and the experts of layers in gpt-oss, DeepSeek-V3 and Llama 3.
LAYERS = [(5760, 2880, 32), (2880, 2880, 0), (2112, 7168, 0), (28672, 4096, 0), (4096, 14336, 0)]
E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def layer(target, activations, m, n, k, experts=0):
    dtype = "float16" if activations == "fp16" else "bfloat16"
    operation = Operation(activations, True, experts or 1, "standard", dtype, experts > 0)
    return Problem(Shape(m, n, k), target, Settings(), operation)


def default_tiles(target, activations):
    """A problem for each tile that is a default on those layers, with a stack and without."""
    found = {}
    for n, k, experts in LAYERS:
        for m in (2**power for power in range(16)):
            config = default_linear_config(problem := layer(target, activations, m, n, k, experts))
            found.setdefault((config.block_m, config.block_n, config.block_k, experts), problem)
    return list(found.values())


def hard_case(m, n, k, ends, dtype, x_extremes, w_extremes, has_nan_scales):
    """Operands with NaN and with rows at these powers of two, and the size of each product."""
    random, experts = torch.Generator().manual_seed(0), len(ends or [0])
    x_powers, w_powers = torch.zeros(m).double(), torch.zeros(n).double()
    x_powers[1:3], w_powers[1:3] = torch.tensor(x_extremes), torch.tensor(w_extremes)
    x = (torch.randn(m, k, generator=random) * 2 ** x_powers[:, None]).to(dtype)
    codes = torch.randint(256, (experts, n, k // 2), generator=random, dtype=torch.uint8)
    scales = torch.randint(2, (experts, n, k // 32), generator=random) + 127 + w_powers[:, None]
    bias = torch.randn(experts, n, generator=random).to(dtype) * 8 * (w_powers == 0)
    x[3, k // 2] = math.nan
    if has_nan_scales:
        scales[0, 3, 0], scales[-1, n - 1, -1] = 255, 255
    codes[0, 3, :16] = 0  # a NaN scale counts even where every code is zero
    return (x, codes, scales.byte(), bias), 2 ** (x_powers[:, None] + w_powers)


def product(config, activations, ends, x, codes, scales, bias, target=None):
    target, shape = target or target_of(x.device), (len(x), codes.shape[1], x.shape[1])
    run = bind(layer(target, activations, *shape, len(ends or [])), config)  # noqa: F811
    if ends is None:
        return run(x, codes[0], scales[0], bias[0], None, None)
    return run(x, codes, scales, bias, None, torch.tensor(ends).int().to(x.device))


def exact_product(activations, ends, x, codes, scales, bias):
    powers = torch.where(scales == 255, math.nan, 2 ** (scales.double() - 127))
    weights = E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(2).long()]
    weights = weights * powers.repeat_interleave(32, 2)
    expected, bounds = torch.zeros(len(x), codes.shape[1]).double(), [0, *(ends or [len(x)])]
    for weight, own, (first, end) in zip(weights, bias, pairwise(bounds), strict=True):
        if end > first:
            expected[first:end] = exact_rounding(x[first:end], activations) @ weight.T + own
    return expected


def assert_right_on_a_hard_case(run, config, activations, m, n, k, ends):  # noqa: F811
    """With fp16, the first case has only scales that fp16 holds, and the second has others."""
    cases, (least, most) = [(torch.bfloat16, (100, -127), (-127, 124), True)], (-109, 109)
    if activations == "fp16":
        cases, (least, most) = [(torch.float16, (12, -14), (-23, 12), False)], (-12, 0)
        cases += [(torch.float16, (13, -20), (-25, 20), True)]
    for each in cases:
        operands, sizes = hard_case(m, n, k, ends, *each)
        result = run(product, config, activations, ends, *operands)
        expected = exact_product(activations, ends, *operands)
        is_normal = (sizes.log2() >= least) & (sizes.log2() <= most)
        assert is_normal[1, 1] and is_normal[2, 2] and expected[0, 3].isnan() == each[-1]
        assert_close((result.double() / sizes)[is_normal], (expected / sizes)[is_normal])


def small_case(problem):
    """The problem's default on the fewest tiles that show it. Those of a stack are ragged."""
    config = default_linear_config(problem)
    config = replace(config, split_k=min(config.split_k, 2))
    m, n, k = config.block_m + 5, config.block_n, 3 * config.block_k * config.split_k
    if problem.operation.grouped:
        return config, problem.operation.activations, m, n + 9, k - 96, [4, 4, m - 1]
    return config, problem.operation.activations, m, n, k, None


def on_an_a100(x, w, bias, ends, activations):
    machine.target_of = lambda device: Target(device, "", "sm_80", 108)  # in this process alone
    os.environ["MXFP4_BACKEND"] = "triton"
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


@pytest.mark.parametrize(
    ("activations", "once", "ends"),
    [
        ("mxfp4", True, [4, 4, 16]),
        pytest.param("mxfp4", False, None, marks=pytest.mark.slow),
        pytest.param("fp8", False, None, marks=pytest.mark.slow),
        pytest.param("bf16", False, [4, 4, 130], marks=pytest.mark.slow),
        pytest.param("fp16", False, [4, 4, 16], marks=pytest.mark.slow),
    ],
)
def test_a_split_in_chiplet_order_adds_the_bias_once(run, activations, once, ends):  # noqa: F811
    config = FusedConfig(16, 32, 128, 2, 2, split_k=2, chiplet_order=True, quantize_once=once)
    config = replace(config, store_cache_hint=".wt")
    assert_right_on_a_hard_case(
        run, config, activations, ends[-1] + 3 if ends else 19, 41, 288, ends
    )


@pytest.mark.gpu
@pytest.mark.parametrize("activations", MODES)
def test_every_default_tile_of_this_gpu(activations):
    """The run that a new digest of these tiles needs."""
    from tests.backends.triton.test_kernels import on_gpu

    for problem in default_tiles(target_of(torch.device("cuda", 0)), activations):
        assert_right_on_a_hard_case(on_gpu, *small_case(problem))


@triton.jit
def own_tile_kernel(out_ptr, tiles_m, TILES_N: tl.constexpr, SPLIT: tl.constexpr):
    part, tile_m, tile_n = tl_own_tile(tiles_m, TILES_N, SPLIT, 8, True)
    tl.store(out_ptr + tl.program_id(0), (part * tiles_m + tile_m) * TILES_N + tile_n)


def tiles_in_chiplet_order(tiles_m, tiles_n, split):
    out = torch.empty(tiles_m * tiles_n * split, dtype=torch.int32)
    own_tile_kernel[(len(out),)](out, tiles_m, tiles_n, split)
    return out


def test_chiplet_order_takes_each_tile_once_and_keeps_neighbours_together(interpreter):  # noqa: F811
    assert sorted(interpreter(tiles_in_chiplet_order, 11, 3, 2).tolist()) == list(range(66))
    first_chiplet = interpreter(tiles_in_chiplet_order, 16, 8, 1)[::8]
    assert (len((first_chiplet // 8).unique()), len((first_chiplet % 8).unique())) == (8, 2)


def test_a_split_that_would_overflow_is_refused():
    problem, config = layer(MI355X, "bf16", 32768, 32768, 1024), FusedConfig(64, 128, 128, 4, 2)
    bind(problem, config)
    with pytest.raises(InputError, match="smaller split_k"):
        bind(problem, replace(config, split_k=2))


@pytest.mark.parametrize(
    ("problem", "changes"),
    [
        *((layer(MI355X, "bf16", 4, 64, 512), {name: 2}) for name in ("unroll_k", "fold_k")),
        (layer(MI355X, "bf16", 4, 64, 512), {"block_m": 8}),
        (Problem(Shape(4, 64, 512), MI355X, Settings()), {"block_k": 128}),
    ],
)
def test_a_kernel_refuses_what_only_the_other_has(problem, changes):
    bind(problem, FusedConfig())
    with pytest.raises(InputError, match=f"{next(iter(changes))}: expected one of"):
        bind(problem, FusedConfig(**changes))
