"""The Triton kernels against the float64 reference, on a GPU and in Triton's interpreter.

The interpreter runs the software path in a process of its own, because Triton chooses it at import.
"""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

from mxfp4_mm.backends.aiter.quantize import quantize_for_aiter
from mxfp4_mm.backends.triton.backend import TritonBackend
from mxfp4_mm.backends.triton.config import FusedConfig, default_fused_config
from mxfp4_mm.backends.triton.family import bind
from mxfp4_mm.backends.triton.format import tl_quantize
from mxfp4_mm.backends.triton.launch import launch
from mxfp4_mm.backends.triton.quantize import quantize_shuffled
from mxfp4_mm.errors import UnsupportedError
from mxfp4_mm.format import NAN_SCALE, quantize
from mxfp4_mm.harness.inputs import make_inputs
from mxfp4_mm.harness.oracle import exact_gemm
from mxfp4_mm.layouts import shuffle_scales, shuffle_weight
from mxfp4_mm.problem import Problem, Settings
from mxfp4_mm.shapes import TASK_SHAPES, Shape
from mxfp4_mm.target import target_of
from tests.helpers import GFX950

# No tile divides any side, and the scales have padding along both N and K.
RAGGED = Shape(19, 176, 832)
OPTIONS = {
    "loop": FusedConfig(),
    "narrow": FusedConfig(16, 32, 512, num_warps=2, num_stages=1),
    "wide": FusedConfig(8, 256, num_warps=2, num_stages=1),
    "deep": FusedConfig(32, 32, 512, num_warps=8, num_stages=1, waves_per_eu=2),
    "unroll": FusedConfig(unroll_k=2, num_stages=1),
    "split": FusedConfig(split_k=2, store_cache_hint=".wt"),
    "fold": FusedConfig(4, 64, fold_k=4, num_warps=8),
    "fold_and_split": FusedConfig(8, 64, num_warps=8, fold_k=2, split_k=2),
    "chiplets": FusedConfig(8, 64, chiplet_order=True, weight_cache_hint=".cg"),
    "chiplets_and_split": FusedConfig(chiplet_order=True, split_k=4),
    "quantize_once": FusedConfig(32, 64, quantize_once=True),
    "quantize_once_and_fold": FusedConfig(16, 64, quantize_once=True, fold_k=2),
}


def repair_interpreter():
    """Triton's interpreter holds bf16 as raw bits, and does arithmetic on them as integers."""
    from triton.language.semantic import TritonSemantic
    from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, TensorHandle

    from mxfp4_mm.backends.triton.interpreter import _dot_scaled, _with_formats

    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)  # which fills new tensors, so that gaps show
    np.seterr(all="ignore")

    def widen(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrow(x):
        bits = torch.from_numpy(np.array(x.data)).bfloat16().view(torch.uint16)
        return TensorHandle(bits.numpy(), tl.bfloat16)

    def to_e4m3(self, x, dtype, rounding):
        assert dtype.scalar == tl.float8e4nv
        bits = torch.from_numpy(np.array(x.data)).to(torch.float8_e4m3fn).view(torch.uint8)
        return TensorHandle(bits.numpy(), tl.float8e4nv)

    def create_fmul(self, x, y):
        product = fmul(self, widen(x), widen(y))
        return narrow(product) if x.dtype.scalar == tl.bfloat16 else product

    def generic_reduce(self, inputs):
        """The same steps on whole slices: Triton's takes minutes, one element at a time."""
        slices = np.moveaxis(inputs[0].handle.data, self.axis, 0)
        tensors = (self.to_tensor(part.copy(), inputs[0].dtype) for part in slices)
        return functools.reduce(self.combine_fn.fn, tensors)

    def patch_tensor(tensor, scope, original=triton.runtime.interpreter._patch_lang_tensor):
        """Triton 3.6 calls `int` on an array of one element, which numpy 2.4 refuses."""
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    triton.runtime.interpreter._patch_lang_tensor = patch_tensor
    ReduceOps.generic_reduce = generic_reduce
    fmul, dot = InterpreterBuilder.create_fmul, InterpreterBuilder.create_dot
    InterpreterBuilder.create_fmul, InterpreterBuilder.create_fp_to_fp = create_fmul, to_e4m3
    InterpreterBuilder.create_dot_scaled, TritonSemantic.dot_scaled = _dot_scaled, _with_formats
    InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest)
    InterpreterBuilder.create_fp_ext = lambda self, x, dtype: self.cast_impl(widen(x), dtype)
    InterpreterBuilder.create_fp_trunc = lambda self, x, dtype: (
        narrow(x) if dtype.scalar == tl.bfloat16 else self.cast_impl(x, dtype)
    )


@pytest.fixture(scope="module")
def interpreter():
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=repair_interpreter) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            pool.submit(os.getpid).result()  # starts the process
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def on_gpu(function, *arguments):
    result = function(*(x.cuda() if torch.is_tensor(x) else x for x in arguments))
    return result.cpu() if torch.is_tensor(result) else tuple(x.cpu() for x in result)


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    """`run(function, *arguments)`, from and to CPU tensors."""
    return on_gpu if request.param == "gpu" else request.getfixturevalue("interpreter")


def fused(config, a, b_shuffle, b_scale_sh):
    shape = Shape(len(a), len(b_shuffle), a.shape[1])
    problem = Problem(shape, target_of(a.device), Settings())
    config = config or default_fused_config(shape, problem.target.capabilities)
    return bind(problem, config)(a, b_shuffle, b_scale_sh)


def two_stage(tile, a, b_shuffle, b_scale_sh):
    problem = Problem(Shape(len(a), len(b_shuffle), a.shape[1]), target_of(a.device), Settings())
    return TritonBackend().plan(problem, tile)[1](a, b_shuffle, b_scale_sh)


def triton_quantize(a):
    return quantize_shuffled(a, target_of(a.device).capabilities)


def operands(shape, seed=0, device="cpu"):
    a, _, _, b_shuffle, b_scale_sh = make_inputs(*shape, seed, device)
    return a, b_shuffle.view(torch.uint8), b_scale_sh.view(torch.uint8)


def assert_exact(actual, expected):
    """These inputs sum without rounding in float32, so not one bit may differ."""
    assert actual.is_contiguous()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def every_bf16():
    """Each bit pattern among its neighbours, and each beside maxima of up to 256 times its size."""
    bits = torch.arange(1 << 16, dtype=torch.int32)
    rows = [bits.view(-1, 32)]
    for step in (0x20, 0x80, 0x100, 0x180, 0x200, 0x400):
        blocks = bits.view(-1, 16).repeat(1, 2)
        lead = torch.arange(len(blocks))
        blocks[lead, lead % 32] = ((blocks[:, 0] & 0x7FFF) + step).clamp(max=0x7FFF)
        rows.append(blocks)
    return torch.cat(rows).to(torch.int16).view(torch.bfloat16).view(-1, 512)


def extreme_scales():
    """Rows of A at scales 0 to 252 and rows of B at 254 to 0, with the products that are normal."""
    generator = torch.Generator().manual_seed(0)
    _, n, k = RAGGED
    a_powers = torch.tensor([-133, -129, -127, -126, -125, -124, -60, 0, 60, 123, 124])
    b_scales = torch.tensor([254, 253, 252, 190, 127, 64, 3, 2, 1, 0, 0]).repeat(n // 11)
    a = torch.randn(len(a_powers), k, generator=generator).clamp(-4, 4).double()
    a = (a * 2.0 ** a_powers[:, None].double()).bfloat16()
    packed = torch.randint(256, (n, k // 2), generator=generator, dtype=torch.uint8)
    scales = b_scales.to(torch.uint8)[:, None].repeat(1, k // 32)
    normal = (a_powers[:, None] + b_scales - 127).abs() < 100
    return (a, shuffle_weight(packed), shuffle_scales(scales, NAN_SCALE)), normal


def non_finite():
    """Inputs with one bad value in each of some rows, and those rows."""
    a, b_shuffle, b_scale_sh = operands(RAGGED)
    places = {0: 0, 3: 831, 7: 300, 8: 301, 9: 777, 17: 512, 18: 31}
    patterns = (0x7FC0, 0x7F80, -0x80, 0x7F60, 0x7F81, -1, -0xA0)
    for (row, column), pattern in zip(places.items(), patterns, strict=True):
        a.view(torch.int16)[row, column] = pattern
    return (a, b_shuffle, b_scale_sh), list(places)


def test_quantize_matches_aiter(run, golden):
    cases = [case for name, case in golden("quant").items() if not name.startswith("nonfinite")]
    # One launch for all of them: a block's result does not depend on where it stands.
    x, q, scale = (torch.cat([case[f].flatten() for case in cases]) for f in ("x", "q", "scale"))
    a = torch.nn.functional.pad(x, (0, -len(x) % 512)).view(-1, 512)
    packed, scales = run(triton_quantize, a)
    scale = torch.nn.functional.pad(scale, (0, -len(scale) % 16)).view(-1, 16)
    assert_exact(packed.flatten()[: len(q)], q)
    assert_exact(scales, shuffle_scales(scale))


@pytest.mark.slow
@pytest.mark.parametrize("make", [every_bf16, lambda: non_finite()[0][0]], ids=["all", "ragged"])
def test_quantize_matches_the_format(run, make):
    a = make()
    packed, scales = run(triton_quantize, a)
    expected_packed, expected_scales = quantize(a)
    assert_exact(packed, expected_packed)
    assert_exact(scales, shuffle_scales(expected_scales))


@triton.jit
def rounding_in_aiters_place(x, COLUMNS, ROWS, BLOCK):
    tl.static_assert(x.dtype == tl.float32 and BLOCK == 32)
    tl.static_assert(x.shape[0] == ROWS and x.shape[1] == COLUMNS)
    return tl_quantize(x.to(tl.bfloat16), False)


def quantize_as_for_aiter(a):
    return quantize_for_aiter(a, rounding_in_aiters_place)


@pytest.mark.slow
@pytest.mark.parametrize("m", [1, 32, 33, 256, 257])
def test_the_launch_for_aiter_shuffles_and_pads_its_scales(run, m):
    a = operands(Shape(m, 16, 512))[0]
    packed, scales = run(quantize_as_for_aiter, a)
    expected_packed, expected_scales = quantize(a)
    assert_exact(packed, expected_packed)
    assert_exact(scales, shuffle_scales(expected_scales))


@pytest.mark.slow
@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_is_exact_and_confines_nan_to_its_row(run, option):
    inputs, bad_rows = non_finite()
    out = run(fused, OPTIONS[option], *inputs)
    assert out.isnan().any(dim=1).nonzero().flatten().tolist() == bad_rows
    assert out[bad_rows].isnan().all()
    assert_exact(out, exact_gemm(*inputs))


@pytest.mark.parametrize("option", ["loop", "fold_and_split", "quantize_once"])
def test_the_whole_range_of_scales(run, option):
    inputs, normal = extreme_scales()
    expected = exact_gemm(*inputs)
    assert expected[2, 0] != 0 and normal[2, 0]  # scale 0 times scale 254
    assert_exact(run(fused, OPTIONS[option], *inputs)[normal], expected[normal])


@pytest.mark.parametrize(
    "shape", [Shape(1, 16, 64), Shape(33, 48, 128), Shape(70, 80, 1664)], ids=str
)
def test_default_settings(run, shape):
    inputs = operands(shape)
    assert_exact(run(fused, None, *inputs), exact_gemm(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("tile", [None, (32, 128), (64, 128), (224, 256)], ids=str)
def test_two_stage(run, tile):
    inputs, _ = non_finite()
    assert_exact(run(two_stage, tile, *inputs), exact_gemm(*inputs))


def test_golden_products(interpreter, golden):
    for case in golden("gemm").values():
        out = interpreter(fused, None, case["A"], case["B_shuffle"], case["B_scale_sh"])
        torch.testing.assert_close(out, case["C"], rtol=0.01, atol=0.01)


@pytest.mark.slow
def test_a_task_shape_with_constant_m(interpreter):
    shape = Shape(4, 2880, 512)
    inputs = operands(shape)
    out = interpreter(fused, default_fused_config(shape, GFX950), *inputs)
    assert_exact(out, exact_gemm(*inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", TASK_SHAPES, ids=str)
def test_the_mi355x_tiles_at_full_size(shape):
    config = default_fused_config(shape, GFX950)
    if target_of(torch.device("cuda")).kind != "gfx950":
        # Expanded to bf16, deeper steps would not fit shared memory.
        config = replace(config, block_k=256, num_stages=1, unroll_k=min(config.unroll_k, 2))
    for seed in range(2):
        inputs = operands(shape, seed, "cuda")
        assert_exact(fused(config, *inputs), exact_gemm(*inputs))


@pytest.mark.gpu
def test_split_k_under_graph_replay_and_on_two_streams():
    shape = Shape(32, 8192, 8192)
    config = FusedConfig(32, 64, split_k=4)
    cases = [operands(shape, seed, "cuda") for seed in range(2)]
    expected = [exact_gemm(*inputs) for inputs in cases]

    held = [x.clone() for x in cases[0]]
    fused(config, *held)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = fused(config, *held)
    for turn in (0, 1, 1, 0):
        for target, source in zip(held, cases[turn], strict=True):
            target.copy_(source)
        graph.replay()
        assert_exact(out, expected[turn])

    def work(inputs):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [fused(config, *inputs) for _ in range(50)]
        torch.cuda.synchronize()
        return results

    torch.cuda.synchronize()
    with ThreadPoolExecutor(2) as pool:
        for results, wanted in zip(list(pool.map(work, cases)), expected, strict=True):
            assert len({result.data_ptr() for result in results}) == 50
            assert all(torch.equal(result, wanted) for result in results)


@pytest.mark.gpu
@pytest.mark.parametrize("once", [False, True], ids=["fused", "quantize_once"])
def test_offsets_near_2_to_the_31(once):
    """A and the result each span 4 GiB, and there are more tiles than a grid's y axis holds."""
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    tail, *weights = operands(Shape(40, 64, 64), device="cuda")
    a = torch.zeros((2**25 - 1, 64), dtype=torch.bfloat16, device="cuda")
    a[-40:] = tail
    out = fused(FusedConfig(64, 64, quantize_once=once), a, *weights)
    assert_exact(out[-40:], exact_gemm(tail, *weights))
    assert out[:-40].amax() == 0 and out[:-40].amin() == 0
    del a, out
    torch.cuda.empty_cache()


def test_tiles_too_large_for_the_gpu_are_refused():
    class Oversized:
        def run(self, *arguments, **named):
            raise triton.OutOfResources(300_000, 232_448, "shared memory")

    with pytest.raises(UnsupportedError, match=r"too large for the GPU.*shared memory"):
        launch(Oversized(), 1)
