"""Every Hopper kernel variant: compiled anywhere, and run on an H100."""

import re
import shutil

import pytest
import torch

from mxfp4_mm import InputError, gemm, pack_weight
from mxfp4_mm.backends.hopper.config import DirectConfig, PipelinedConfig
from mxfp4_mm.backends.hopper.selection import default_hopper_config, hopper_variants
from mxfp4_mm.shapes import TASK_SHAPES, Shape
from tests.helpers import assert_right, operands

pytest.importorskip("cuda.bindings", reason="needs cuda-bindings: the nvrtc extra")

from mxfp4_mm.backends.hopper import compiler
from mxfp4_mm.backends.hopper.launch import builds_of, plan_hopper

RAGGED_K = 2880  # not a multiple of any step, and long enough to refill most rings


@pytest.mark.slow
@pytest.mark.parametrize("config", hopper_variants(RAGGED_K), ids=repr)
def test_each_variant_compiles(config):
    for build in builds_of(config, RAGGED_K):
        assert compiler.compile_cubin(build)[0].startswith(b"\x7fELF")


@pytest.mark.parametrize("shape", TASK_SHAPES, ids=str)
def test_the_tasks_kernels_compile_cleanly(shape):
    _, report = compiler.compile_cubin(builds_of(default_hopper_config(shape, 132), shape.k)[0])
    assert not re.search(r"Performance Loss|[1-9]\d* bytes spill", report)


@pytest.mark.parametrize(
    ("shape", "kernel"),
    [
        ((4, 2880, 512), "direct 8x16"),
        ((16, 2112, 7168), "direct 16x32 split 2"),
        ((32, 4096, 512), "direct 16x32"),
        ((32, 2880, 512), "direct 16x16"),
        ((64, 7168, 2048), "pipelined 64x128 split 2"),
        ((256, 3072, 1536), "pipelined 64x192 split 2"),
        ((1, 4096, 4096), "direct 8x32"),
        ((128, 4096, 4096), "round, pipelined 128x64 split 2"),
        ((4096, 4096, 4096), "round, pipelined 256x128"),
    ],
    ids=str,
)
def test_the_selection_picks_the_kernels_that_were_timed(shape, kernel):
    assert str(default_hopper_config(Shape(*shape), 132)) == kernel


def test_a_changed_source_is_compiled_again(monkeypatch, tmp_path):
    sources = shutil.copytree(compiler.SOURCE_FOLDER, tmp_path / "sources")
    monkeypatch.setattr(compiler, "SOURCE_FOLDER", sources)
    compiled = []
    monkeypatch.setattr(compiler, "compile_cubin", lambda b: compiled.append(b) or (b"code", ""))
    build = builds_of(DirectConfig(8, 16, 8), 64)[0]
    for name in ("selection.py", "direct.cu", "format.cuh"):
        (sources / name).write_text("changed")
        compiler.cached_cubin(build, tmp_path / "cache")
    assert len(compiled) == 3


def test_the_disk_cache_is_used_and_repairs_itself(monkeypatch, tmp_path):
    compiled = []
    monkeypatch.setattr(compiler, "compile_cubin", lambda b: compiled.append(b) or (b"code", ""))
    build = builds_of(DirectConfig(8, 16, 8), 64)[0]
    assert (
        compiler.cached_cubin(build, tmp_path / "cache")
        == compiler.cached_cubin(build, tmp_path / "cache")
        == b"code"
    )
    assert len(compiled) == 1
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert compiler.cached_cubin(build, tmp_path / "cache") == b"code"
    assert len(compiled) == 2


def test_a_cache_that_cannot_be_written_costs_a_warning(monkeypatch, tmp_path):
    monkeypatch.setattr(compiler, "compile_cubin", lambda build: (b"code", ""))
    (tmp_path / "file").touch()
    build = builds_of(DirectConfig(8, 16, 8), 64)[0]
    with pytest.warns(UserWarning, match="cannot cache kernels in .*; set MXFP4_CACHE_DIR"):
        assert compiler.cached_cubin(build, tmp_path / "file" / "cache") == b"code"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DirectConfig(8, "16;", 8), "tile_n: expected one of"),
        (lambda: PipelinedConfig(64, 128, 2, 1, 8, 256, 16), "bytes of shared memory"),
        (lambda: PipelinedConfig(64, 64, 1, 2, 8, 128, 3), "slots: expected a multiple of 2"),
        (lambda: PipelinedConfig(256, 256, 1, 1, 0, 128, 2), "expected fewer warps"),
    ],
)
def test_settings_that_cannot_work_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("k", "config"), [(k, c) for k in (64, RAGGED_K) for c in hopper_variants(k)], ids=repr
)
def test_each_variant_on_ragged_shapes_and_every_range(k, config):
    shape = Shape(config.tile_m + 3, config.tile_n + 16, k)
    a, *weight = operands(*shape)
    run = plan_hopper(shape, config, a.device)
    result = run(a, *weight)
    assert_right(result, a, *weight)
    assert all(torch.equal(run(a, *weight), result) for _ in range(3))

    # The second half of K moves to the ends of the scales' range, in opposite directions.
    b = operands(shape.n, 16, k, seed=1)[0]
    for up, down in ((2.0**124, 2.0**-127), (2.0**-127, 2.0**124)):
        far_a, far_b = a.clone(), b.clone()
        far_a[:, k // 2 :] *= up
        far_b[:, k // 2 :] *= down
        far_a[1, 0] = torch.inf
        inputs = far_a, *pack_weight(far_b)
        assert_right(run(*inputs), *inputs)


@pytest.mark.hopper
def test_the_documented_way_to_set_a_tensor_maps_address(monkeypatch):
    monkeypatch.setattr("mxfp4_mm.backends.hopper.driver._address_is_first_word", lambda: False)
    inputs = operands(64, 128, 512)
    run = plan_hopper(Shape(64, 128, 512), hopper_variants(512)[-1], inputs[0].device)
    assert_right(run(*inputs), *inputs)


@pytest.mark.hopper
@pytest.mark.parametrize(
    "shape", [(64, 192, 32768), (2, 16 * 70000, 64), (600000, 16, 64)], ids=str
)
def test_long_k_and_large_grids(shape):
    inputs = operands(*shape)
    assert_right(gemm(*inputs), *inputs)


@pytest.mark.hopper
@pytest.mark.parametrize("shape", [*TASK_SHAPES, Shape(256, 4096, 4096)], ids=str)
def test_a_call_keeps_nothing(shape):
    a, b_shuffle, b_scale_sh = operands(*shape)
    inputs = a, b_shuffle.view(torch.float4_e2m1fn_x2), b_scale_sh.view(torch.float8_e8m0fnu)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(50):
        gemm(*inputs)
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.max_memory_allocated() - before < 64 * 2**20
