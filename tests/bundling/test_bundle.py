import json
import re
import runpy
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from mxfp4_mm import InputError, register_strategy
from mxfp4_mm.backends.cuda.direct import DirectConfig
from mxfp4_mm.backends.triton.config import FusedConfig
from mxfp4_mm.bundling.bundle import make_bundle
from mxfp4_mm.bundling.server_rules import HEADER, broken_rules
from mxfp4_mm.bundling.verification import Verdict
from mxfp4_mm.problem import Settings, TuningKey
from mxfp4_mm.runtime.tuning_table import Tuned, TuningTable
from mxfp4_mm.runtime.variables import tuning_table_path
from mxfp4_mm.shapes import Shape
from mxfp4_mm.strategies.default import DEFAULT
from mxfp4_mm.tiles import TileRow, asm_kernel_name
from tests.helpers import CPU_STRATEGIES, GPU_STRATEGIES, assert_right, operands, plugin_source

SMALL = "--shape", "4x32x256"
# Runs the bundle where neither the package nor, if asked, Triton can be imported.
ALONE = """
import sys, torch
sys.modules.update(dict.fromkeys(sys.argv[1:]))
from submission import custom_kernel
torch.save([custom_kernel((a, None, None, b, s)) for a, b, s in torch.load("in.pt")], "out.pt")
"""


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [*GPU_STRATEGIES, "16x2112x7168:csv,1-32:asm,fused"])
def test_each_bundle_passes_its_own_checks(cli, tmp_path, strategy):
    path = tmp_path / "my file; $x.py"
    code, out, _ = cli("bundle", "--strategy", strategy, "-o", path, "--json", *SMALL)
    assert code == 0 and shlex.split(json.loads(out)["command"])[-1] == str(path)
    source = path.read_text()
    assert source == bundle_source(strategy)
    assert "stream" not in source.lower() and "nvrtc" not in source.lower()
    guard = [sys.executable, "-m", "kernelguard", "--api-mode"]
    assert not json.loads(subprocess.check_output(guard, input=source.encode()))["should_filter"]


@pytest.mark.parametrize(
    ("device", "strategy"),
    [("cpu", name) for name in CPU_STRATEGIES]
    + [pytest.param("cuda", name, marks=pytest.mark.gpu) for name in GPU_STRATEGIES],
)
def test_alone_in_an_empty_folder(tmp_path, device, strategy):
    (tmp_path / "submission.py").write_text(bundle_source(strategy))
    sets = [operands(4, 2880, 512, seed, device) for seed in (1, 2)]
    torch.save(sets, tmp_path / "in.pt")
    absent = ["mxfp4_mm"] + ["triton"] * (device == "cpu" and strategy == "auto")
    subprocess.run([sys.executable, "-c", ALONE, *absent], cwd=tmp_path, check=True)
    for result, inputs in zip(torch.load(tmp_path / "out.pt"), sets, strict=True):
        assert_right(result, *inputs)


def test_tables_and_settings_are_baked_in(tmp_path, monkeypatch):
    def baked(strategy):
        (tmp_path / "b.py").write_text(make_bundle(replace(settings, strategy=strategy)).text)
        return runpy.run_path(str(tmp_path / "b.py"))["SETTINGS"]

    shape, config = Shape(4, 32, 256), FusedConfig(8, 64, 512)
    odd = TuningKey("gfx950\n'); import os #:\n\n", 256, "triton", shape)
    tuned = {odd: config, TuningKey("sm_90", 132, "hopper", shape): DirectConfig(8, 16, 8)}
    rows = (TileRow(shape, asm_kernel_name((96, 128))),)
    winners = {TuningKey("gfx950", 256, "any", shape): "asm"}
    settings = Settings(asm_max_m=7, tile_rows=rows, tuned=tuned, winners=winners, cache_dir="/me")
    csv, auto = baked("csv"), baked("auto")
    assert (csv.strategy, csv.asm_max_m, csv.tile_rows) == ("csv", 7, rows)
    assert (csv.tuned, csv.winners, csv.cache_dir, auto.tile_rows) == ({}, {}, None, ())
    assert {key: vars(value) for key, value in auto.tuned.items()} == {odd: vars(config)}
    assert auto.winners == winners and "def plan_asm" in (tmp_path / "b.py").read_text()


def test_only_an_untouched_bundle_is_replaced_unasked(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("mxfp4_mm.cli.bundle.verify", lambda *_: Verdict([], [], None))
    path = tmp_path / "submission.py"
    edited = bundle_source("fused").replace("num_warps=8", "num_warps=4")
    for text, said in (("# my own work", "not a bundle"), (edited, "edited by hand")):
        path.write_text(text)
        code, _, err = cli("bundle", "-o", path)
        assert (code, path.read_text()) == (2, text) and "--force" in err and said in err
    assert cli("bundle", "-o", path, "--force")[0] == cli("bundle", "-o", path)[0] == 0
    assert cli("bundle", "-o", tmp_path)[0] == 2


CK = "a4w4_blockscale_256x32x128x128_16x16_intrawave_v3"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "row", "message"),
    [
        ({"STRATEGY": "csv"}, f"sm_90,132,4,2880,512,0,{asm_kernel_name((64, 128))}", "no row is"),
        ({"STRATEGY": "csv"}, f"gfx950,256,256,3072,1536,0,{CK}", "256x3072x1536 .* Composable"),
        ({"STRATEGY": "1-4:asm", "ASM_TILE": "256x256"}, "", "4x2880x512 .* 256 divides N"),
        ({"STRATEGY": "fused", "BACKEND": "aiter"}, "", "has no fused kernel"),
    ],
    ids=["other GPU", "Composable Kernel", "tile", "backend"],
)
def test_settings_that_an_mi355x_cannot_run_are_refused(
    cli, tmp_path, monkeypatch, variables, row, message
):
    (tmp_path / "t.csv").write_text(f"gfx,cu_num,M,N,K,splitK,kernelName\n{row}\n")
    (tmp_path / "json.py").write_text("raise SystemExit('a scratch file in the folder was run')")
    monkeypatch.chdir(tmp_path)
    for name, value in (variables | {"CONFIG_CSV": "t.csv"}).items():
        monkeypatch.setenv(f"MXFP4_{name}", value)
    code, _, err = cli("bundle", "-o", "s.py")
    assert code == 2 and re.search(message, err) and not (tmp_path / "s.py").exists(), err


@pytest.mark.slow
def test_a_tuned_configuration_that_cannot_fit_is_refused(cli, tmp_path):
    pytest.importorskip("triton")
    key = TuningKey("gfx950", 256, "triton", Shape(16, 2112, 7168))
    config = FusedConfig(128, 128, 1024, num_warps=8, num_stages=4)
    TuningTable(tuning_table_path()).save_config(key, Tuned(config, 1.0))
    code, _, err = cli("bundle", "-o", tmp_path / "s.py", "--no-run")
    assert code == 2 and "bytes of LDS" in err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = a * 2", "fails on 4x32x256 here: .* wrong"),
        ("open(__file__ + '.data')", "No such file"),
    ],
)
def test_a_bundle_that_is_wrong_here_is_not_written(cli, plugin, tmp_path, body, message):
    plugin("mine.py", plugin_source("mine", body))
    code, _, err = cli("bundle", "--strategy", "mine", "-o", tmp_path / "s.py", *SMALL)
    assert code == 1 and re.search(message, err) and not (tmp_path / "s.py").exists()


def test_a_strategy_that_cannot_be_bundled_is_not_left_out():
    register_strategy(replace(DEFAULT, name="local"))
    with pytest.raises(InputError, match="cannot bundle strategy local: no importable module"):
        bundle_source("1-4:local")


GOOD = "\n".join([*HEADER, "def custom_kernel(data):\n    return data[0] @ data[1].T\n"])
CACHED = """
_cache = {}
def custom_kernel(data):
    key = data[0].data_ptr()
    if key in _cache:
        return _cache[key]
    _cache[key] = data[0] @ data[1].T
    return _cache[key]
"""
NOISE = torch.randint(2**60, (6000,), generator=torch.Generator().manual_seed(0)).tolist()
BROKEN = {
    "stream": GOOD + "# upSTREAM",
    "leading comments": "import os\n" + GOOD,
    "once each": HEADER[0] + "\n" + GOOD,
    "limit is 1,000,000": GOOD + "# padding\n" * 100_001,
    "packs to": GOOD + f"# {NOISE}",
    "__main__": GOOD + "if __name__ == '__main__': pass",
    "imports mxfp4_mm": GOOD + "import mxfp4_mm",
    "not valid Python": GOOD + "(",
    "does not define": "\n".join(HEADER),
    "kernelguard": "\n".join(HEADER) + CACHED,
}


@pytest.mark.parametrize("fault", BROKEN)
def test_each_rule_can_be_broken(fault):
    assert any(fault in line for line in broken_rules(BROKEN[fault]))


def bundle_source(strategy, **settings):
    return make_bundle(Settings(strategy, **settings)).text


@pytest.mark.parametrize(
    ("strategy", "backend", "present", "absent"),
    [
        ("fused", None, "mxfp4_gemm_kernel", "DEFAULT GRAPH AUTO AiterBackend fused_candidates"),
        ("default", None, "quantize_for_aiter_kernel torch_gemm", "FUSED ASM plan_from_table"),
        ("asm", "aiter", "quantize_for_aiter_kernel", "mxfp4_gemm_kernel torch_gemm DEFAULT"),
        ("csv", None, "SHIPPED_ROWS plan_from_table", "GRAPHS read_tile_csv"),
        ("graph", None, "GRAPHS plan_default", "CSV FUSED ctypes"),
        (
            "auto",
            None,
            "FUSED DEFAULT",
            "ASM CSV GRAPHS CONFIGS mxfp4_linear_kernel require_right Binding",
        ),
    ],
)
def test_a_bundle_holds_what_its_settings_reach(strategy, backend, present, absent):
    source = bundle_source(strategy, backend=backend)
    words = set(re.findall(r"\w+", source))
    assert set(present.split()) <= words and not set(absent.split()) & words
    pytest.importorskip("ruff", reason="needs the dev extra")
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_fused_bundle_is_no_longer_than_that_of_0_2_0():
    assert len(bundle_source("fused").splitlines()) <= 1212


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fused", "auto"])
def test_a_bundle_launches_the_code_that_was_emulated(monkeypatch, tmp_path, strategy):
    emulated = pytest.importorskip("tests.backends.triton.test_emulated_code")
    if sys.modules["triton"].__version__ != "3.6.0":
        pytest.skip("the code was emulated as Triton 3.6.0 compiles it")
    (tmp_path / "b.py").write_text(bundle_source(strategy))
    names = runpy.run_path(str(tmp_path / "b.py"))
    problem = names["Problem"](names["Shape"](16, 2112, 7168), names["MI355X"], names["SETTINGS"])
    run = names["plan_strategy"](strategy, problem).run
    inputs = emulated.meta_operands(*problem.shape)
    digest = emulated.digest_of_launches("gfx950", lambda: run(*inputs))
    emulated.assert_emulated("gfx950 fused 16x2112x7168", digest)
