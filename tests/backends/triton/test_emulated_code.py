"""The machine code for AMD GPUs is still the code that was emulated.

The digests cover what a call launches on such a GPU: instructions, registers, grids and arguments.

Trust an emulator only once aiter's 32x128 kernel is exact on it. rocjitsu 0.2.0 (`96b8d0f254`)
gives wrong results, and no error, until these are corrected:

- The scaled MFMA ignores its choice of scale byte and the NaN scale. Without scales, an `f8f6f4`
  MFMA is decoded at the wrong size. MFMAs misread operands in accumulator registers.
- `v_permlane16_swap_b32` skips lanes 32-63.
- `ds_read_b64_tr_b8` and `_b16` have the wrong order of lanes. Lane i of 16 gets column i.
- Integer addition, subtraction and SDWA ignore `clamp`. SDWA's `abs` and `neg` miss an f16's sign.
- `v_pk_{add,mul,fma}_f32` and `v_pk_mov_b32` misread a pair of scalar registers, and the last
  chooses its high word by `op_sel_hi` where it should by `op_sel`.
- `v_pk_mul_f16` reads an inline constant as the bits of an f32. Triton 3.9 emits that for gfx942.
- A buffer load to LDS skips lanes that are out of range. Triton 3.9 relies on their zeros.
"""

import hashlib
import re
from unittest.mock import patch

import pytest
import torch

from mxfp4_mm import MXFP4Weight
from mxfp4_mm.backends.triton import family
from mxfp4_mm.backends.triton.config import FusedConfig, default_fused_config
from mxfp4_mm.backends.triton.family import TRITON
from mxfp4_mm.backends.triton.inspection import compile_for
from mxfp4_mm.layouts import shuffled_scale_shape
from mxfp4_mm.problem import Problem, Settings, TuningKey
from mxfp4_mm.runtime.operands import problem_of
from mxfp4_mm.shapes import TASK_SHAPES, Shape
from mxfp4_mm.strategies.registry import plan_strategy
from mxfp4_mm.target import ARCHITECTURES, MI355X, Target, target_of
from tests.helpers import GFX950
from tests.test_linear import assert_close, exact_grouped_linear
from tests.test_linear import case as linear_case

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(
    triton.__version__ != "3.6.0", reason="the code was emulated as Triton 3.6.0 compiles it"
)

RAGGED = Shape(19, 176, 1856)
OPTIONS = {
    "loop": FusedConfig(split_k=2, store_cache_hint=".wt"),
    "fold": FusedConfig(8, 32, fold_k=4, unroll_k=2, chiplet_order=True),
    "once": FusedConfig(32, 128, quantize_once=True),
}
# (architecture, strategy, shape, tuned option)
CASES = [
    *(("gfx950", "fused", shape, None) for shape in TASK_SHAPES),
    *(("gfx950", "fused", RAGGED, option) for option in (None, *OPTIONS)),
    ("gfx950", "asm", RAGGED, None),
    ("gfx950", "default", Shape(300, 1008, 256), None),
]
# One for each tile that large problems get.
LARGE = [(128, 2112, 7168), (32, 28672, 4096), (256, 2880, 2880), (512, 2880, 2880)]
LARGE += [(1024, 2880, 2880), (128, 8192, 28672), (4096, 8192, 8192)]
OPTIONS_OF_LARGE = {
    f"as {Shape(*each)}": default_fused_config(Shape(*each), GFX950) for each in LARGE
}
CASES += [
    pytest.param(("gfx950", "fused", Shape(131, 176, 1856), option), marks=pytest.mark.slow)
    for option in OPTIONS_OF_LARGE
]
OPTIONS["largest"] = default_fused_config(Shape(4096, 8192, 8192), ARCHITECTURES["gfx942"])
CASES += [
    pytest.param(("gfx942", *case), marks=pytest.mark.slow)
    for case in (
        ("fused", Shape(16, 2112, 7168), None),
        ("fused", RAGGED, None),
        ("fused", Shape(131, 176, 1856), "largest"),
        ("asm", RAGGED, None),
        ("default", Shape(300, 1008, 256), None),
    )
]
# M, N, K, the dtype and the ends of a stack. The first is long enough for a split.
LINEARS = [
    (5, 77, 2080, torch.float16, None),
    (70, 40, 96, torch.bfloat16, [30, 10, 61]),
    (70, 130, 288, torch.bfloat16, None),
]
# What each format of activations must use on gfx950.
INSTRUCTIONS = {
    "bf16": ["v_cvt_scalef32_pk_bf16_fp4"],
    "fp16": ["v_cvt_scalef32_pk_f16_fp4"],
    "fp8": ["v_cvt_scalef32_pk_fp8_f32", "v_mfma_scale_f32"],
    "mxfp4": ["v_cvt_scalef32_pk_fp4_bf16", "v_mfma_scale_f32"],
}
EMULATED = {
    "gfx950 fused 8x2112x7168": "2ac921a9a721eed4",
    "gfx950 fused 16x3072x1536": "516cde2b928a481b",
    "gfx950 fused 64x3072x1536": "5278eee7635a156b",
    "gfx950 fused 256x2880x512": "ea85d8665047a505",
    "gfx950 fused 4x2880x512": "6cd02a9ec8d9f81c",
    "gfx950 fused 16x2112x7168": "6e8a6bdf81b7ab15",
    "gfx950 fused 32x4096x512": "eac5ef10b4c165de",
    "gfx950 fused 32x2880x512": "495ccc0a89e7c209",
    "gfx950 fused 64x7168x2048": "399a0f2175701b0a",
    "gfx950 fused 256x3072x1536": "0e680faeced74968",
    "gfx950 fused 19x176x1856": "17cc2bef3da12081",
    "gfx950 fused 19x176x1856 loop": "d663817d2c0ff16b",
    "gfx950 fused 19x176x1856 fold": "d305fbccc9eb5282",
    "gfx950 fused 19x176x1856 once": "d2bf412e6d2d466e",
    "gfx950 asm 19x176x1856": "d2bf412e6d2d466e",
    "gfx950 default 300x1008x256": "3e2885c6439981c2",
    "gfx950 launch for aiter": "6816627c110bc1e9",
    "gfx950 example": "43daad477dd358f6",
    "gfx950 linear bf16": "f6cdf307bc7551e2",
    "gfx950 linear fp16": "57840dafc4739e8a",
    "gfx950 linear fp8": "ed3fc83dff223203",
    "gfx950 linear mxfp4": "691336223da28f56",
    "gfx950 fused 131x176x1856 as 128x2112x7168": "93ce1b00bbf88230",
    "gfx950 fused 131x176x1856 as 32x28672x4096": "40c17f2d2472c583",
    "gfx950 fused 131x176x1856 as 256x2880x2880": "875d2443e9a39a0f",
    "gfx950 fused 131x176x1856 as 512x2880x2880": "c056f3e0d31e6afe",
    "gfx950 fused 131x176x1856 as 1024x2880x2880": "8ba35cbb9040dcba",
    "gfx950 fused 131x176x1856 as 128x8192x28672": "985502aee475e268",
    "gfx950 fused 131x176x1856 as 4096x8192x8192": "dc2a6bf59408eba2",
    "gfx950 tiles bf16": "a1ca7d2386103bc8",
    "gfx950 tiles fp16": "ea8a178f2b145d2a",
    "gfx950 tiles fp8": "1fa3c51ab1e639f7",
    "gfx950 tiles mxfp4": "d60f1e29f0529bf4",
    "gfx950 experts": "8f52e57d75bbc899",
    "gfx942 linear bf16": "80bfd2547be5f50a",
    "gfx942 linear fp16": "2463dded83bd253f",
    "gfx942 linear fp8": "b50e98b63bd7f4e8",
    "gfx942 linear mxfp4": "19b208d0af3cac1d",
    "gfx942 tiles bf16": "37846835236acfff",
    "gfx942 tiles fp16": "f794bd151dce4c18",
    "gfx942 tiles fp8": "4e2dee7e5cef7312",
    "gfx942 tiles mxfp4": "89f0320312e9b077",
    "gfx942 fused 16x2112x7168": "24cd33d395909855",
    "gfx942 fused 19x176x1856": "c5187c3bdbecf467",
    "gfx942 fused 131x176x1856 largest": "aaa403fa1f4a4daa",
    "gfx942 asm 19x176x1856": "711dbe47d767084d",
    "gfx942 default 300x1008x256": "76ef5b0a01f87d84",
    "gfx950 expand": "66f4367158c902e1",
    "gfx942 expand": "f96e1d09ce5b906d",
}


def name_of(case):
    return " ".join(str(part) for part in case if part)


def plan_of(target, strategy, shape, option):
    key = TuningKey(target.arch, target.compute_units, "triton", shape)
    tuned = {key: (OPTIONS | OPTIONS_OF_LARGE)[option]} if option else {}
    settings = Settings(backend="triton", tuned=tuned)
    return plan_strategy(strategy, Problem(shape, target, settings))


def meta_operands(m, n, k):
    a = torch.empty((m, k), dtype=torch.bfloat16, device="meta")
    return a, *(
        a.new_empty(s, dtype=torch.uint8) for s in ((n, k // 2), shuffled_scale_shape(n, k))
    )


def compile_launches(arch, call):
    from mxfp4_mm.backends.triton.launch import launch

    code = r"^\s+((?:[sv]|ds|buffer|global|flat|scratch)_|\.amdhsa_(?!kernel ))([^;\n]*)"
    facts, real = [], triton.JITFunction.run

    def as_ours(kernel, *arguments, grid, warmup, **named):
        """A bundle and a plug-in launch their kernels themselves."""
        if warmup:
            return real(kernel, *arguments, grid=grid, warmup=True, **named)
        return launch(kernel, *grid, *arguments, **named)

    with patch.object(triton.JITFunction, "run", as_ours):
        launches = compile_for(Target(torch.device("meta"), "", arch, 256), call)
    for kernel, programs, _ in launches:
        lines = re.findall(code, kernel.asm["amdgcn"], re.MULTILINE)
        facts.append(
            (["".join(line).strip() for line in lines], (programs,), kernel.metadata.shared)
        )
    return facts


def digest_of(launches):
    return hashlib.sha256(repr(launches).encode()).hexdigest()[:16]


def digest_of_launches(arch, call):
    return digest_of(compile_launches(arch, call))


def assert_emulated(name, digest):
    assert digest == EMULATED.get(name), (
        f"The machine code of {name!r} has changed, and its digest is now {digest}. No test on a "
        "CPU can tell whether it is right. Emulate it again, or run it on the GPU, as "
        "docs/gfx950.md describes, and only then update EMULATED."
    )


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_the_code_is_what_was_emulated(case):
    arch, strategy, (m, n, k), option = case
    target = Target(torch.device("meta"), "", arch, 256)
    a, *weight = meta_operands(m, n, k)
    plan = plan_of(target, strategy, Shape(m, n, k), option)
    digest = digest_of_launches(arch, lambda: plan.run(a, *weight))
    assert_emulated(name_of(case), digest)


def test_the_launch_for_aiter_is_what_was_emulated():
    """With our rounding in the place of aiter's, which is not installed here."""
    from tests.backends.triton.test_kernels import quantize_as_for_aiter

    a = torch.empty((33, 512), dtype=torch.bfloat16, device="meta")
    digest = digest_of_launches("gfx950", lambda: quantize_as_for_aiter(a))
    assert_emulated("gfx950 launch for aiter", digest)


def run_linears(target, activations):
    """Each result, and the operands that it came from."""
    for m, n, k, dtype, ends in LINEARS:
        dtype = torch.float16 if activations == "fp16" else dtype
        x, w, bias = linear_case(m, n, k, dtype, experts=[len(ends)] if ends else ())
        weight = MXFP4Weight.from_float(w).to(target.device)
        problem = problem_of(weight.codes, "standard", activations, dtype, True).at(m)
        on_device = [t.to(target.device) for t in (x, bias, torch.tensor(ends or [0]).int())]
        problem = problem._replace(target=target)
        result = TRITON.build(problem, TRITON.default(problem))[1](
            on_device[0], weight.codes, weight.scales, on_device[1], None, ends and on_device[2]
        )
        yield result, (x, w, bias, ends)


@pytest.mark.slow
@pytest.mark.parametrize("activations", INSTRUCTIONS)
@pytest.mark.parametrize("arch", ["gfx950", "gfx942"])
def test_the_code_of_linear_is_what_was_emulated(arch, activations):
    target = Target(torch.device("meta"), "", arch, 256)
    launches = compile_launches(arch, lambda: list(run_linears(target, activations)))
    used = [name for name in INSTRUCTIONS[activations] if name in repr(launches)]
    assert used == (INSTRUCTIONS[activations] if arch == "gfx950" else [])
    assert_emulated(f"{arch} linear {activations}", digest_of(launches))


@pytest.mark.slow
@pytest.mark.parametrize("activations", INSTRUCTIONS)
@pytest.mark.parametrize(("arch", "units"), [("gfx950", 256), ("gfx942", 304)])
def test_the_default_tiles_of_linear_are_what_was_emulated(arch, units, activations):
    from tests.backends.triton import test_linear as tiles

    def launch_each():
        target = Target(torch.device("meta"), "", arch, units)
        for problem in tiles.default_tiles(target, activations):
            config, _, m, n, k, ends = tiles.small_case(problem)
            small = tiles.layer(target, activations, m, n, k, len(ends or []))
            family.bind(small, config)(*family.meta_operands(small))

    assert_emulated(f"{arch} tiles {activations}", digest_of_launches(arch, launch_each))


@pytest.mark.slow
def test_the_code_around_the_experts_is_what_was_emulated():
    """The GPU tests of test_experts.py are the run that a new digest needs."""
    from mxfp4_mm.backends.triton.experts import TritonSteps

    def launch_each():
        steps = TritonSteps(MI355X)
        for tokens in (7, 300):
            x = torch.empty((tokens, 96), dtype=torch.bfloat16, device="meta")
            rows, ends, places = steps.sort_rows(x, x.new_empty((tokens, 3), dtype=torch.int64), 5)
        steps.swiglu(rows, 1.0, None, 0.0, False), steps.swiglu(rows, 1.702, 7.0, 1.0, True)
        steps.sum_rows(rows, places, places.float(), ends)

    assert_emulated("gfx950 experts", digest_of_launches("gfx950", launch_each))


@pytest.mark.gpu
@pytest.mark.parametrize("activations", INSTRUCTIONS)
def test_the_pinned_code_of_linear_is_right(activations):
    for result, (x, w, bias, ends) in run_linears(target_of(torch.device("cuda", 0)), activations):
        w, bias, ends = (w, bias, ends) if ends else (w[None], bias[None], [len(x)])
        assert_close(result, exact_grouped_linear(x, w, bias, ends, activations))


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_the_pinned_code_is_exact(case):
    """The run that a new digest needs."""
    from mxfp4_mm.harness.oracle import exact_gemm
    from tests.helpers import operands

    inputs = operands(*case[2])
    target = target_of(inputs[0].device)
    if target.arch != case[0]:
        pytest.skip(f"needs a {case[0]}")
    assert torch.equal(plan_of(target, *case[1:]).run(*inputs), exact_gemm(*inputs))
