"""The aiter backend: against the real library on a gfx950 that has it, else against the double."""

import importlib
import sys
from types import SimpleNamespace

import aiter_double
import pytest
import torch
from helpers import assert_right, operands

from mxfp4_mm import InputError, UnsupportedError, devices, gemm
from mxfp4_mm.backends.aiter_backend import aiter_is_installed
from mxfp4_mm.devices import Target, target_of
from mxfp4_mm.dispatch import plan_for
from mxfp4_mm.inputs import default_device
from mxfp4_mm.oracle import reference_gemm
from mxfp4_mm.problem import Problem, Settings
from mxfp4_mm.shapes import Shape
from mxfp4_mm.strategies.auto import auto_choice
from mxfp4_mm.strategies.csv import SHIPPED_ROWS
from mxfp4_mm.tile_csv import read_tile_csv
from mxfp4_mm.tiles import ASM_KERNELS, asm_kernel_id

REAL = target_of(default_device()).kind == "gfx950" and aiter_is_installed()
DOUBLES = [("pin", 256), ("head", 256), ("head without gfx", 128)]
needs_double = pytest.mark.skipif(REAL, reason="relies on the double's table")


@pytest.fixture(params=[("real", 0)] if REAL else DOUBLES, ids=lambda param: param[0])
def aiter(request, monkeypatch, tmp_path):
    version, units = request.param
    if REAL:
        calls, device = [], default_device()
        module = importlib.import_module("aiter.ops.gemm_op_a4w4")
        real = module.gemm_a4w4_asm

        def recording(*arguments, **options):
            calls.append(ASM_KERNELS.get(arguments[5], "heuristic"))
            return real(*arguments, **options)

        monkeypatch.setattr(module, "gemm_a4w4_asm", recording)
        monkeypatch.setattr("aiter.gemm_a4w4_asm", recording)
    else:
        calls = aiter_double.install(monkeypatch, tmp_path / "aiter", version, units)
        device = torch.device("cpu")
        monkeypatch.setattr(devices, "probe_device", lambda d: Target(d, "double", "gfx950", units))
    target_of.cache_clear()
    plan_for.cache_clear()

    def kernel_for(strategy, *shape):
        inputs = operands(*shape, device=device)
        run = reference_gemm if strategy == "reference" else lambda *x: gemm(*x, strategy=strategy)
        result = run(*inputs)
        assert_right(result, *inputs)
        assert result.is_contiguous()
        return calls.pop() if calls else None

    def use_csv(*rows, units=None):
        units = units or target_of(device).compute_units
        lines = [f"{units},{m},{n},{k},0,{kernel}" for m, n, k, kernel in rows]
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.csv"
        path.write_text("\n".join(["cu_num,M,N,K,splitK,kernelName", *lines]))
        monkeypatch.setenv("MXFP4_CONFIG_CSV", str(path))

    yield SimpleNamespace(kernel_for=kernel_for, use_csv=use_csv, device=device)
    target_of.cache_clear()
    plan_for.cache_clear()


def test_default_leaves_the_choice_to_aiter(aiter):
    assert aiter.kernel_for("default", 4, 2880, 512) == "heuristic"
    assert aiter.kernel_for("default", 256, 3072, 1536) == (32, 128)


def test_asm_names_its_tile_up_to_the_threshold(aiter, monkeypatch):
    assert aiter.kernel_for("asm", 1, 144, 256) == (32, 128)
    assert aiter.kernel_for("asm", 32, 144, 256) == (32, 128)
    assert aiter.kernel_for("asm", 33, 144, 256) == "heuristic"
    monkeypatch.setenv("MXFP4_ASM_MAX_M", "64")
    monkeypatch.setenv("MXFP4_ASM_TILE", "64X256")
    assert aiter.kernel_for("asm", 33, 144, 256) == (64, 256)
    monkeypatch.setenv("MXFP4_ASM_TILE", "256x256")
    with pytest.raises(UnsupportedError, match="unless 256 divides N = 144"):
        aiter.kernel_for("asm", 33, 144, 256)


def test_asm_results_outlive_the_next_call(aiter):
    first, second = (operands(5, 32, 256, seed, aiter.device) for seed in (1, 2))
    result = gemm(*first, strategy="asm")
    gemm(*second, strategy="asm")
    assert_right(result, *first)


def test_csv_fills_gaps_and_leaves_the_reference_alone(aiter):
    assert aiter.kernel_for("reference", 4, 2880, 512) == "heuristic"  # aiter remembers this miss
    assert aiter.kernel_for("csv", 4, 2880, 512) == (32, 128)
    assert aiter.kernel_for("csv", 32, 4096, 512) == (64, 128)
    assert aiter.kernel_for("csv", 20, 2880, 512) == (64, 128)  # M rounds up to a row
    assert aiter.kernel_for("csv", 7, 48, 256) == "heuristic"
    assert aiter.kernel_for("reference", 4, 2880, 512) == "heuristic"


def test_the_shipped_rows():
    ids = {tuple(row.shape): asm_kernel_id(ASM_KERNELS[row.kernel]) for row in SHIPPED_ROWS}
    assert ids == {
        (4, 2880, 512): 21,
        (16, 2112, 7168): 21,
        (32, 4096, 512): 29,
        (32, 2880, 512): 29,
    }
    assert ASM_KERNELS == aiter_double.KERNELS


@needs_double
def test_shipped_rows_yield_to_aiters_own(aiter, monkeypatch):
    monkeypatch.setitem(aiter_double.TABLE, (16, 2880, 512), aiter_double.mangled(96, 128))
    assert aiter.kernel_for("csv", 4, 2880, 512) == (96, 128)


def test_the_users_rows_override(aiter):
    tile = aiter_double.mangled(96, 128)
    aiter.use_csv((256, 3072, 1536, tile), (4, 2880, 512, tile))
    assert aiter.kernel_for("csv", 256, 3072, 1536) == (96, 128)
    assert aiter.kernel_for("csv", 4, 2880, 512) == (96, 128)
    assert aiter.kernel_for("reference", 256, 3072, 1536) == (32, 128)


def test_rows_that_cannot_take_effect_are_reported(aiter):
    aiter.use_csv((4, 32, 256, aiter_double.mangled(32, 128)), units=304)
    with pytest.raises(InputError, match="no row is for this GPU"):
        aiter.kernel_for("csv", 4, 32, 256)
    aiter.use_csv((4, 32, 256, aiter_double.COMPOSABLE))
    with pytest.raises(UnsupportedError, match="name an assembly kernel"):
        aiter.kernel_for("csv", 4, 32, 256)


@needs_double
def test_an_injection_that_aiter_ignores_is_reported(aiter, monkeypatch):
    monkeypatch.setattr(sys.modules["aiter.jit.utils.chip_info"], "get_cu_num", lambda: 1)
    with pytest.raises(UnsupportedError, match="ignored the row"):
        aiter.kernel_for("csv", 4, 2880, 512)


@needs_double
def test_aiters_own_rows_run_unless_they_are_known_to_be_wrong(aiter):
    assert aiter.kernel_for("csv", 512, 256, 256) == "composable"
    assert aiter.kernel_for("default", 256, 800, 256) == (256, 128)
    assert aiter.kernel_for("reference", 300, 48, 256) == (256, 128)


@pytest.mark.parametrize("strategy", ["default", "asm", "csv"])
def test_k_that_would_read_padding_is_refused(aiter, strategy):
    with pytest.raises(UnsupportedError, match="multiple of 256, got K = 320"):
        aiter.kernel_for(strategy, 4, 32, 320)
    assert aiter.kernel_for("reference", 4, 32, 320) is None  # float64 instead


def test_auto_on_gfx950(aiter):
    def pick(*shape, **settings):
        problem = Problem(Shape(*shape), target_of(aiter.device), Settings(**settings))
        return auto_choice(problem).name

    assert pick(256, 3072, 1536) == "fused"
    assert pick(257, 3072, 1536) == "default"
    assert pick(4, 2880, 512, backend="aiter") == "default"
    if importlib.util.find_spec("triton"):
        assert pick(257, 3072, 320) == "fused"


def test_tune_writes_a_file_that_csv_then_follows(aiter, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("mxfp4_mm.cli.tune.default_device", lambda: aiter.device)
    path = tmp_path / "tuned.csv"
    for shape in ("4x32x256", "8x48x256"):
        assert cli("tune", "--csv", path, "--shape", shape, "--limit", 3, "--runs", 2)[0] == 0
    first, second = read_tile_csv(path)
    assert (first.shape, second.shape) == ((4, 32, 256), (8, 48, 256))
    monkeypatch.setenv("MXFP4_CONFIG_CSV", str(path))
    assert aiter.kernel_for("csv", 4, 32, 256) == ASM_KERNELS[first.kernel]


@needs_double
def test_pypis_unrelated_aiter_is_not_mistaken_for_amds(monkeypatch, tmp_path):
    (tmp_path / "aiter").mkdir()
    (tmp_path / "aiter" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert not aiter_is_installed()
