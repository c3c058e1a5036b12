"""Every Hopper kernel variant: compiled anywhere, and run on an H100."""

import re
import time

import pytest
import torch
from helpers import assert_right, operands

from mxfp4_mm import InputError, gemm, pack_weight
from mxfp4_mm.kernels.hopper.config import DirectConfig, PipelinedConfig
from mxfp4_mm.kernels.hopper.selection import default_hopper_config, hopper_variants
from mxfp4_mm.shapes import TASK_SHAPES, Shape

pytest.importorskip("cuda.bindings", reason="needs cuda-bindings: the nvrtc extra")

from mxfp4_mm.kernels.hopper import compiler
from mxfp4_mm.kernels.hopper.launch import builds_of, plan_hopper

RAGGED_K = 2880  # not a multiple of any step, and long enough to refill most rings


@pytest.mark.parametrize("config", hopper_variants(RAGGED_K), ids=repr)
def test_each_variant_compiles(config):
    for build in builds_of(config, RAGGED_K):
        assert compiler.compile_cubin(build)[0].startswith(b"\x7fELF")


@pytest.mark.parametrize("shape", TASK_SHAPES, ids=str)
def test_the_tasks_kernels_compile_cleanly(shape):
    _, report = compiler.compile_cubin(builds_of(default_hopper_config(shape, 132), shape.k)[0])
    assert not re.search(r"Performance Loss|[1-9]\d* bytes spill", report)


def test_new_m_reuses_a_bounded_set_of_kernels():
    chosen = {default_hopper_config(Shape(m, 4096, 4096), 132) for m in range(1, 5000)}
    assert chosen <= set(hopper_variants(4096))
    assert len(hopper_variants(4096)) <= 24


def test_the_disk_cache_is_used_and_repairs_itself(monkeypatch, tmp_path):
    monkeypatch.setenv("MXFP4_CACHE_DIR", str(tmp_path / "cache"))
    compiled = []
    monkeypatch.setattr(compiler, "compile_cubin", lambda b: compiled.append(b) or (b"code", ""))
    build = builds_of(DirectConfig(8, 16, 8), 64)[0]
    assert compiler.cached_cubin(build) == compiler.cached_cubin(build) == b"code"
    assert len(compiled) == 1
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert compiler.cached_cubin(build) == b"code"
    assert len(compiled) == 2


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
@pytest.mark.parametrize(
    "shape", [(64, 192, 32768), (2, 16 * 70000, 64), (600000, 16, 64)], ids=str
)
def test_long_k_and_large_grids(shape):
    inputs = operands(*shape)
    assert_right(gemm(*inputs), *inputs)


@pytest.mark.hopper
@pytest.mark.parametrize("shape", [*TASK_SHAPES, Shape(256, 4096, 4096)], ids=str)
def test_a_warm_call_is_cheap_and_keeps_nothing(shape):
    a, b_shuffle, b_scale_sh = operands(*shape)
    inputs = a, b_shuffle.view(torch.float4_e2m1fn_x2), b_scale_sh.view(torch.float8_e8m0fnu)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    batches = []
    for _ in range(30):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(50):
            gemm(*inputs)
        batches.append((time.perf_counter() - start) / 50)
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.max_memory_allocated() - before < 64 * 2**20
    assert min(batches) < 30e-6
