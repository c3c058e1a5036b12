"""What the compiler makes of the kernels, for GPUs that need not be present."""

import re
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

import triton

from mxfp4_mm.backends.triton.backend import TritonBackend, tiled_config
from mxfp4_mm.backends.triton.config import FusedConfig, default_fused_config
from mxfp4_mm.backends.triton.fused import bind_fused
from mxfp4_mm.backends.triton.inspection import (
    assembly_instructions,
    inspect_problem,
    summarize,
)
from mxfp4_mm.errors import InputError, UnsupportedError
from mxfp4_mm.problem import Problem, Settings
from mxfp4_mm.shapes import TASK_SHAPES, Shape
from mxfp4_mm.target import MI355X, Target
from tests.helpers import GFX950, NVIDIA

leaderboard_triton = pytest.mark.skipif(
    not triton.__version__.startswith("3.6."), reason="counts hold for the leaderboard's Triton 3.6"
)

# The leaderboard's rank 8: its settings, its launches, and its instructions under Triton 3.6.0,
# which vary a little with how it is specialised. These are the lowest counts seen.
RANK_8 = {
    Shape(4, 2880, 512): (FusedConfig(4, 128, 256, 4, 2, 1), 1, 403),
    Shape(16, 2112, 7168): (FusedConfig(16, 128, 512, 4, 2, 3, split_k=14), 2, 510),
    Shape(32, 4096, 512): (FusedConfig(16, 32, 256, 4, 3, 3), 1, 483),
    Shape(32, 2880, 512): (FusedConfig(8, 128, 256, 4, 2, 2), 1, 418),
    Shape(64, 7168, 2048): (FusedConfig(16, 128, 512, 4, 2, 2), 1, 899),
    Shape(256, 3072, 1536): (FusedConfig(16, 256, 512, 8, 2, 2), 1, 680),
}


def inspect_shape(shape, config, target=MI355X):
    return inspect_problem(Problem(shape, target, Settings()), config)


def bind(shape, config):
    return bind_fused(Problem(shape, MI355X, Settings()), config)


def inspect_default(shape):
    return inspect_shape(shape, default_fused_config(shape, GFX950))


@pytest.mark.parametrize("shape", TASK_SHAPES, ids=str)
def test_task_shapes_use_the_hardware_and_do_not_spill(shape):
    report = summarize(inspect_default(shape))
    assert report["scaled_mfma"] > 0
    assert report["fp4_converts"] > 0
    assert report["spills"] == 0


@pytest.mark.slow
@leaderboard_triton
@pytest.mark.parametrize("shape", RANK_8, ids=str)
def test_no_more_instructions_or_launches_than_rank_8(shape):
    config, launches, instructions = RANK_8[shape]
    for inspection in (inspect_default(shape), inspect_shape(shape, config)):
        report = summarize(inspection)
        assert report["launches"] <= launches
        assert report["instructions"] <= instructions


@leaderboard_triton
@pytest.mark.parametrize("shape", RANK_8, ids=str)
def test_loads_are_wide_and_early_and_only_a_passes_through_lds(shape):
    inspection = inspect_default(shape)
    kernel, config = inspection.launches[0].compiled, inspection.config
    code = assembly_instructions(kernel.asm["amdgcn"])
    loads = [at for at, line in enumerate(code) if re.match("(buffer|global)_load", line)]
    assert {code[at].split()[0] for at in loads} == {"buffer_load_dwordx4", "buffer_load_dword"}
    assert loads[-1] < next(at for at, line in enumerate(code) if "vmcnt" in line)
    assert kernel.metadata.shared <= config.block_m * config.block_k // 2


@pytest.mark.parametrize(
    "config",
    [
        FusedConfig(8, 32, fold_k=4, unroll_k=2, chiplet_order=True),
        FusedConfig(32, 128, quantize_once=True, split_k=2, store_cache_hint=".wt"),
    ],
    ids=["fold", "quantize_once"],
)
def test_tuner_options_stay_native_on_ragged_shapes(config):
    report = summarize(inspect_shape(Shape(19, 176, 1856), config))
    assert report["scaled_mfma"] > 0 and report["fp4_converts"] > 0 and report["spills"] == 0


def test_a_new_m_needs_no_new_kernel():
    config = FusedConfig(split_k=2, quantize_once=True)
    launches = [inspect_shape(Shape(m, 64, 512), config).launches for m in (1, 16, 37)]
    assert len({each.compiled.hash for own in launches for each in own}) == 3


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_86", "gfx942"])
@pytest.mark.parametrize(
    ("shape", "tile"),
    [((64, 7168, 2048), None), ((1000, 176, 832), None), ((256, 3072, 1536), (256, 256))],
    ids=["fused", "quantize_once", "largest_tile"],
)
def test_software_kernels_fit_the_gpus_with_little_shared_memory(arch, shape, tile):
    target = Target(torch.device("cuda"), "", arch, 100)
    gpu = target.capabilities
    config = tiled_config(tile, gpu) if tile else default_fused_config(Shape(*shape), gpu)
    for kernel, _, _ in inspect_shape(Shape(*shape), config, target).launches:
        assert kernel.metadata.shared <= {"sm_86": 99, "gfx942": 64}[arch] * 1024


@pytest.mark.parametrize(
    ("tile", "nearest"),
    [
        ((32, 128), (32, 128)),
        ((64, 128), (64, 128)),
        ((96, 640), (64, 128)),
        ((224, 256), (128, 128)),
    ],
)
def test_aiter_tiles_reach_the_plan(tile, nearest):
    problem = Problem(Shape(16, 2112, 7168), MI355X, Settings())
    assert TritonBackend().plan(problem, tile)[0] == "{}x{}".format(*nearest)


def test_a_tile_that_aiter_cannot_have_is_refused():
    with pytest.raises(InputError, match="got 0x128"):
        tiled_config((0, 128), NVIDIA)


def test_an_old_triton_is_refused_by_name(monkeypatch):
    arguments = Shape(4, 32, 256), FusedConfig()
    for version in ("3.6.0+rocm7.2.0.gitba5c1517", "3.10.0", "4.0.0"):
        monkeypatch.setattr(triton, "__version__", version)
        assert callable(bind(*arguments))
    monkeypatch.setattr(triton, "__version__", "3.5.1")
    with pytest.raises(UnsupportedError, match=r"Triton 3\.6 or later, got 3\.5\.1"):
        bind(*arguments)


def test_launches_that_would_overflow_are_refused():
    shape, config = Shape(32768, 32768, 1024), FusedConfig(64, 128)
    bind(shape, config)
    for bad in (replace(config, split_k=2), FusedConfig(4, 32, num_warps=8)):
        with pytest.raises(InputError, match="larger tiles or a smaller split_k"):
            bind(shape, bad)
