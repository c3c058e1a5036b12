"""The aiter backend: against the real library on a gfx950 that has it, else against the double."""

import importlib
import json
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mxfp4_mm import InputError, UnsupportedError, gemm
from mxfp4_mm import target as devices
from mxfp4_mm.backends.aiter import gpus
from mxfp4_mm.backends.aiter.backend import aiter_is_installed
from mxfp4_mm.backends.aiter.table import aiter_correction
from mxfp4_mm.backends.choice import BACKENDS
from mxfp4_mm.harness.oracle import exact_gemm
from mxfp4_mm.harness.task_reference import reference_gemm
from mxfp4_mm.problem import Operation, Problem, Settings
from mxfp4_mm.runtime.dispatch import plan_for
from mxfp4_mm.runtime.machine import default_device
from mxfp4_mm.runtime.tile_csv import read_tile_csv
from mxfp4_mm.runtime.variables import forget_settings
from mxfp4_mm.shapes import TASK_SHAPES, Shape
from mxfp4_mm.strategies.auto import auto_choice
from mxfp4_mm.strategies.csv import SHIPPED_ROWS
from mxfp4_mm.strategies.registry import plan_strategy
from mxfp4_mm.target import Target, target_of
from mxfp4_mm.tiles import ASM_KERNELS, ASM_TILES, asm_kernel_id
from tests.backends.aiter import double as aiter_double
from tests.helpers import assert_right, operands

triton = pytest.importorskip("triton")

REAL = target_of(default_device()).kind == "gfx950" and aiter_is_installed()
VERSIONS = [("real", 256)] if REAL else [("pin", 256), ("head", 256), ("head without gfx", 128)]
needs_double = pytest.mark.skipif(REAL, reason="relies on the double's table")
one_version = pytest.mark.parametrize("aiter", VERSIONS[:1], indirect=True, ids=lambda v: v[0])
OWN = "aiter's own choice"


def record_real_launches(monkeypatch):
    launches = []
    module = importlib.import_module("aiter.ops.gemm_op_a4w4")

    def record(owner, name, describe):
        real = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *x, **more: launches.append(describe(*x)) or real(*x, **more)
        )

    record(sys.modules["aiter"], "gemm_a4w4_asm", lambda *x: (ASM_KERNELS.get(x[5]), "named"))
    record(module, "gemm_a4w4_asm", lambda *x: (None, "aiter's"))
    record(triton.JITFunction, "run", lambda *x: "quantize")
    return launches


@pytest.fixture(params=VERSIONS, ids=lambda param: param[0])
def aiter(request, monkeypatch, tmp_path):
    version, units = request.param
    if REAL:
        launches, device = record_real_launches(monkeypatch), default_device()
    else:
        launches = aiter_double.install(monkeypatch, tmp_path / "aiter", version, units)
        device = torch.device("cpu")
        monkeypatch.setattr(devices, "probe_device", lambda d: Target(d, "double", "gfx950", units))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(gpus, "_AITER_HOME", {})
    target_of.cache_clear()
    forget_settings()

    def kernel_for(strategy, *shape):
        """Check the result, and give the tile that was asked for by name, or OWN."""
        inputs = operands(*shape, device=device)
        run = reference_gemm if strategy == "reference" else lambda *x: gemm(*x, strategy=strategy)
        launches.clear()
        result = run(*inputs)
        assert_right(result, *inputs)
        assert result.is_contiguous()
        return (launches[-1][0] if launches[-1][1] == "named" else OWN) if launches else None

    def use_csv(*rows, units=None):
        units = units or target_of(device).compute_units
        lines = [f"{units},{m},{n},{k},0,{kernel}" for m, n, k, kernel in rows]
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.csv"
        path.write_text("\n".join(["cu_num,M,N,K,splitK,kernelName", *lines]))
        monkeypatch.setenv("MXFP4_CONFIG_CSV", str(path))

    def problem(*shape, device=device, **settings):
        return Problem(Shape(*shape), Target(device, "", "gfx950", units), Settings(**settings))

    yield SimpleNamespace(**locals())
    target_of.cache_clear()
    forget_settings()


@one_version
def test_the_tasks_shapes_keep_aiters_own_choice(aiter):
    assert [aiter_correction(aiter.problem(*shape)) for shape in TASK_SHAPES] == [None] * 10
    assert aiter.kernel_for("default", 4, 2880, 512) == OWN


@one_version
@pytest.mark.parametrize(("shape", "wrong"), [((16, 128, 256), 1920), ((33, 48, 512), None)])
def test_aiter_alone_is_wrong(aiter, shape, wrong):
    """The faults that the other tests guard against are there, in the double as in the library."""
    from aiter import gemm_a4w4_asm

    a, b, scales = operands(*shape, device="cpu")
    packed, a_scales = aiter_double.encode(a)
    dtypes = [aiter_double.FP4] * 2 + [aiter_double.E8M0] * 2
    tensors = packed, b, aiter_double.shuffle(a_scales), scales
    out = torch.empty((512, shape[1]), dtype=a.dtype, device=aiter.device)
    typed = (tensor.to(aiter.device).view(t) for tensor, t in zip(tensors, dtypes, strict=True))
    gemm_a4w4_asm(*typed, out, "" if wrong else aiter_double.mangled(32, 128), log2_k_split=0)
    count = (out[: len(a)].cpu() != exact_gemm(a, b, scales)).sum()
    assert count > 0 and wrong in (None, count)


@one_version
@pytest.mark.parametrize("strategy", ["default", "asm", "csv", "reference"])
def test_the_residues_of_m_and_n(aiter, strategy):
    for m in (1, 16, 33, 193, 300):
        for n in (32, 96, 128, 160, 256, 288, 512):
            aiter.kernel_for(strategy, m, n, 256)


@one_version
@pytest.mark.parametrize("tile", ASM_TILES, ids=str)
def test_a_named_tile_is_right_or_refused(aiter, tile):
    for m, n in ((1, tile[1]), (tile[0] + 17, tile[1] + 32)):
        inputs = operands(m, n, 256, device=aiter.device)
        if tile in aiter_double.UNCHECKED and n % tile[1]:
            with pytest.raises(UnsupportedError, match=f"unless {tile[1]} divides N = {n}"):
                BACKENDS["aiter"].plan(aiter.problem(m, n, 256), tile)
        else:
            _, run = BACKENDS["aiter"].plan(aiter.problem(m, n, 256), tile)
            assert_right(run(*inputs), *inputs)


@needs_double
@pytest.mark.parametrize("order", [1, -1], ids=["as built", "another hash map"])
def test_no_shape_reaches_a_faulty_tile(aiter, monkeypatch, order):
    monkeypatch.setattr(aiter_double, "TILES", aiter_double.TILES[::order])
    for m in (1, 32, 64, 65, 192, 224, 256, 300, 1000, 4096, 5000):
        for n in (*range(32, 1100, 32), *range(1120, 70000, 992), 32064, 32800, 65504):
            own = aiter_double.heuristic(m, n, aiter.units)
            named = aiter_correction(aiter.problem(m, n, 768))
            tile, unchecked = named or own, (named or own) in aiter_double.UNCHECKED
            assert not (unchecked and n % tile[1]), (m, n)
            assert named or not (unchecked and aiter_double.up(m, 32) % tile[0]), (m, n)
            if order == 1 and not (own in aiter_double.UNCHECKED and n % own[1]):
                assert tile == own, (m, n)


@one_version
def test_the_reference_is_the_tasks_own_call_where_that_is_right(aiter):
    assert aiter.kernel_for("reference", 7, 288, 256) == OWN
    assert aiter.launches[0] == "quantize" and (REAL or aiter.launches[1:3] == ["copy"] * 2)
    assert aiter.kernel_for("reference", 16, 128, 256) != OWN


class Operators(TorchDispatchMode):
    """Lists torch's operators that would launch something."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "aten" and not operator.is_view and "empty" not in str(operator):
            self.seen.append(operator)
        return operator(*arguments, **options or {})


@pytest.mark.parametrize("strategy", ["default", "asm", "csv"])
def test_a_call_is_two_launches(aiter, strategy):
    inputs = operands(4, 2880, 512, device=aiter.device)
    run = plan_strategy(strategy, aiter.problem(4, 2880, 512)).run
    run(*inputs)
    aiter.launches.clear()
    with Operators() as operators:
        run(*inputs)
    assert operators.seen == [] and len(aiter.launches) == 2 and aiter.launches[0] == "quantize"


def test_asm_names_its_tile_up_to_the_threshold(aiter, monkeypatch):
    assert aiter.kernel_for("asm", 1, 160, 256) == (32, 128)
    assert aiter.kernel_for("asm", 32, 160, 256) == (32, 128)
    assert aiter.kernel_for("asm", 33, 160, 256) == aiter.kernel_for("default", 33, 160, 256)
    monkeypatch.setenv("MXFP4_ASM_MAX_M", "64")
    monkeypatch.setenv("MXFP4_ASM_TILE", "64X256")
    assert aiter.kernel_for("asm", 33, 160, 256) == (64, 256)
    monkeypatch.setenv("MXFP4_ASM_TILE", "256x256")
    with pytest.raises(UnsupportedError, match="unless 256 divides N = 160"):
        aiter.kernel_for("asm", 33, 160, 256)


@one_version
def test_asm_results_outlive_the_next_call(aiter):
    first, second = (operands(5, 32, 256, seed, aiter.device) for seed in (1, 2))
    result = gemm(*first, strategy="asm")
    gemm(*second, strategy="asm")
    assert_right(result, *first)


def test_csv_fills_gaps_and_leaves_the_reference_alone(aiter):
    assert aiter.kernel_for("reference", 4, 2880, 512) == OWN  # aiter remembers this miss
    assert aiter.kernel_for("csv", 4, 2880, 512) == (32, 128)
    assert aiter.kernel_for("csv", 32, 4096, 512) == (64, 128)
    assert aiter.kernel_for("csv", 20, 2880, 512) == (64, 128)  # M rounds up to a row
    assert aiter.kernel_for("csv", 7, 64, 256) == aiter.kernel_for("default", 7, 64, 256)
    assert aiter.kernel_for("reference", 4, 2880, 512) == OWN
    assert aiter.launches[-1][0] != (32, 128)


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
    monkeypatch.setitem(aiter_double.TABLE, (16, 2880, 512), (aiter_double.mangled(96, 128), 0))
    assert aiter.kernel_for("csv", 4, 2880, 512) == OWN
    assert aiter.launches[-1][0] == (96, 128)


@one_version
def test_the_users_rows_override(aiter):
    tile = aiter_double.mangled(96, 128)
    aiter.use_csv((256, 3072, 1536, tile), (4, 2880, 512, tile))
    assert aiter.kernel_for("csv", 256, 3072, 1536) == (96, 128)
    assert aiter.kernel_for("csv", 4, 2880, 512) == (96, 128)
    lookup = sys.modules["aiter.ops.gemm_op_a4w4"].get_GEMM_config
    assert lookup(256, 3072, 1536)["kernelName"] == aiter_double.mangled(32, 128)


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
@pytest.mark.parametrize("strategy", ["default", "csv", "reference"])
def test_aiters_own_rows_run_unless_they_are_wrong(aiter, strategy):
    assert aiter.kernel_for(strategy, 512, 256, 256) == OWN and "composable" in aiter.launches
    assert aiter.kernel_for(strategy, 512, 512, 256) == OWN
    assert aiter.kernel_for(strategy, 256, 800, 256) not in (OWN, *aiter_double.UNCHECKED)
    assert aiter.kernel_for(strategy, 300, 512, 256) == (256, 256)  # with room for whole tiles
    assert aiter.kernel_for(strategy, 256, 256, 1024) == (256, 256)  # without the split


@one_version
@pytest.mark.parametrize("strategy", ["default", "asm", "csv"])
@pytest.mark.parametrize(
    ("shape", "reason"),
    [((4, 32, 320), "multiple of 256, got K = 320"), ((33, 48, 512), "multiple of 32, got N = 48")],
)
def test_shapes_that_every_tile_gets_wrong_are_refused(aiter, strategy, shape, reason):
    with pytest.raises(UnsupportedError, match=reason):
        aiter.kernel_for(strategy, *shape)
    assert aiter.kernel_for("reference", *shape) is None  # float64 instead


@one_version
def test_auto_on_gfx950(aiter):
    def pick(*shape, **settings):
        return auto_choice(aiter.problem(*shape, **settings)).name

    assert pick(256, 3072, 1536) == "fused"
    assert pick(257, 3072, 1536) == "default"
    assert pick(4, 2880, 512, backend="aiter") == "default"
    assert pick(257, 3072, 320) == pick(300, 1008, 256) == "fused"


@one_version
def test_auto_gives_aiter_a_layers_weight_only_if_it_is_packed_and_m_is_large(aiter):
    def backend(m, layout):
        operation = Operation("mxfp4", bias=True, layout=layout, dtype="float16")
        return plan_for(aiter.problem(m, 3072, 1536)._replace(operation=operation), "auto").backend

    assert backend(257, "shuffled") == "aiter"
    assert backend(256, "shuffled") == backend(257, "standard") == "triton"


@needs_double
def test_a_second_gpu(aiter):
    first, second = (aiter.problem(300, 64, 256, device=torch.device("cuda", i)) for i in (1, 0))
    assert plan_strategy("auto", first).backend == "aiter"
    if aiter.version == "pin":
        with pytest.raises(UnsupportedError, match="bound to cuda:1, not cuda:0"):
            plan_strategy("default", second)
        assert plan_strategy("auto", second).backend == "triton"
    else:
        assert plan_strategy("default", second).backend == "aiter"


@needs_double
@one_version
def test_a_gpu_that_other_code_may_have_bound_aiter_to(aiter, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiter.jit.module_gemm_a4w4_asm", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: 1 - index)
    with pytest.raises(UnsupportedError, match="bound to cuda:0, not cuda:1"):
        plan_strategy("asm", aiter.problem(4, 64, 256, device=torch.device("cuda", 1)))
    assert plan_strategy("asm", aiter.problem(4, 64, 256, device=torch.device("cuda", 0)))


@one_version
def test_json_stays_pure_though_aiter_logs(aiter, cli):
    code, out, err = cli("check", "--strategy", "asm", "--shape", "4x32x256", "--json")
    assert code == 0 and json.loads(out)[0]["backend"] == "aiter"
    assert REAL or "hipModuleLoad" in err


@one_version
@pytest.mark.parametrize("command", ["check --strategy default", "tune --limit 2 --csv t.csv"])
def test_a_gemm_that_returns_zeros_fails(aiter, cli, in_process, monkeypatch, tmp_path, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("aiter.gemm_a4w4", lambda a, b, *x, **_: a.new_zeros(4, 32).bfloat16())
    monkeypatch.setattr("aiter.gemm_a4w4_asm", lambda *x, **_: x[4].zero_())
    assert cli(*command.split(), "--shape", "4x32x256")[0] == 1
    assert not (tmp_path / "t.csv").exists()


@one_version
def test_tune_writes_a_file_that_csv_then_follows(aiter, cli, in_process, tmp_path, monkeypatch):
    monkeypatch.setattr("mxfp4_mm.harness.timing._FILL_FLOATS", 1)
    path = tmp_path / "tuned.csv"
    for shape in ("4x32x256", "8x64x256"):
        assert cli("tune", "--csv", path, "--shape", shape, "--limit", 3, "--runs", 2)[0] == 0
    first, second = read_tile_csv(path)
    assert (first.shape, second.shape) == ((4, 32, 256), (8, 64, 256))
    monkeypatch.setenv("MXFP4_CONFIG_CSV", str(path))
    assert aiter.kernel_for("csv", 4, 32, 256) == ASM_KERNELS[first.kernel]


@needs_double
def test_pypis_unrelated_aiter_is_not_mistaken_for_amds(monkeypatch, tmp_path):
    (tmp_path / "aiter").mkdir()
    (tmp_path / "aiter" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert not aiter_is_installed()
