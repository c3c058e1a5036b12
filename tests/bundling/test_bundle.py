import json
import re
import runpy
import shlex
import subprocess
import sys

import pytest
import torch

from mxfp4_mm.backends.hopper.config import DirectConfig
from mxfp4_mm.backends.triton.config import FusedConfig
from mxfp4_mm.bundling.bundle import bundled_settings, make_bundle
from mxfp4_mm.bundling.server_rules import HEADER, broken_rules
from mxfp4_mm.problem import Settings, TuningKey
from mxfp4_mm.runtime.tuning_table import Tuned, update_tuning_table
from mxfp4_mm.runtime.variables import tuning_table_path
from mxfp4_mm.shapes import Shape
from mxfp4_mm.tiles import asm_kernel_name
from tests.helpers import CPU_STRATEGIES, GPU_STRATEGIES, assert_right, operands

# Runs the bundle where neither the package nor, if asked, Triton can be imported.
ALONE = """
import sys, torch
sys.modules.update(dict.fromkeys(sys.argv[1:]))
from submission import custom_kernel
torch.save([custom_kernel((a, None, None, b, s)) for a, b, s in torch.load("in.pt")], "out.pt")
"""


@pytest.mark.parametrize("strategy", GPU_STRATEGIES)
def test_each_bundle_keeps_the_servers_rules(cli, tmp_path, strategy):
    path = tmp_path / "my file; $x.py"
    code, out, _ = cli("bundle", "--strategy", strategy, "-o", path, "--json")
    assert code == 0
    assert shlex.split(json.loads(out)["command"])[-1] == str(path)
    source = path.read_text()
    assert source == make_bundle(bundled_settings(Settings(strategy)))
    assert "stream" not in source.lower() and "nvrtc" not in source.lower()
    guard = [sys.executable, "-m", "kernelguard", "--api-mode"]
    assert not json.loads(subprocess.check_output(guard, input=source.encode()))["should_filter"]


@pytest.mark.parametrize(
    ("device", "strategy"),
    [("cpu", name) for name in CPU_STRATEGIES]
    + [pytest.param("cuda", name, marks=pytest.mark.gpu) for name in GPU_STRATEGIES],
)
def test_alone_in_an_empty_folder(cli, tmp_path, device, strategy):
    assert cli("bundle", "--strategy", strategy, "-o", tmp_path / "submission.py")[0] == 0
    sets = [operands(4, 2880, 512, seed, device) for seed in (1, 2)]
    torch.save(sets, tmp_path / "in.pt")
    absent = ["mxfp4_mm"] + ["triton"] * (device == "cpu" and strategy == "auto")
    subprocess.run([sys.executable, "-c", ALONE, *absent], cwd=tmp_path, check=True)
    for result, inputs in zip(torch.load(tmp_path / "out.pt"), sets, strict=True):
        assert_right(result, *inputs)


def test_tables_and_settings_are_baked_in(cli, tmp_path, monkeypatch):
    shape, config = Shape(4, 32, 256), FusedConfig(8, 64, 512)
    odd = TuningKey("gfx950\n'); import os #:\n\n", 256, "triton", shape)
    update_tuning_table(tuning_table_path(), odd, Tuned(config, 1.0))
    hopper = TuningKey("sm_90", 132, "hopper", shape)
    update_tuning_table(tuning_table_path(), hopper, Tuned(DirectConfig(8, 16, 8), 1.0))
    kernel = asm_kernel_name((96, 128))
    (tmp_path / "t.csv").write_text(f"cu_num,M,N,K,splitK,kernelName\n256,4,32,256,0,{kernel}")
    monkeypatch.setenv("MXFP4_CONFIG_CSV", str(tmp_path / "t.csv"))
    monkeypatch.setenv("MXFP4_ASM_MAX_M", "7")
    monkeypatch.setenv("MXFP4_STRATEGY", "CSV")
    assert cli("bundle", "-o", tmp_path / "b.py")[0] == 0
    baked = runpy.run_path(str(tmp_path / "b.py"))["SETTINGS"]
    assert (baked.strategy, baked.asm_max_m, baked.tuned) == ("csv", 7, {})
    assert baked.tile_rows == ((shape, kernel, 256, None),)
    assert cli("bundle", "--strategy", "auto", "-o", tmp_path / "b.py")[0] == 0
    baked = runpy.run_path(str(tmp_path / "b.py"))["SETTINGS"]
    assert {key: vars(value) for key, value in baked.tuned.items()} == {odd: vars(config)}
    assert baked.tile_rows == ()


def test_only_an_earlier_bundle_is_replaced_unasked(cli, tmp_path):
    path = tmp_path / "submission.py"
    path.write_text("# my own work")
    code, _, err = cli("bundle", "-o", path)
    assert (code, path.read_text()) == (2, "# my own work") and "--force" in err
    assert cli("bundle", "-o", path, "--force")[0] == cli("bundle", "-o", path)[0] == 0
    assert cli("bundle", "-o", tmp_path)[0] == 2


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
    return make_bundle(bundled_settings(Settings(strategy, **settings)))


@pytest.mark.parametrize(
    ("strategy", "backend", "present", "absent"),
    [
        ("fused", None, "mxfp4_gemm_kernel", "DEFAULT GRAPH AUTO AiterBackend fused_candidates"),
        ("default", None, "quantize_for_aiter_kernel torch_gemm", "FUSED ASM plan_from_table"),
        ("asm", "aiter", "quantize_for_aiter_kernel", "mxfp4_gemm_kernel torch_gemm DEFAULT"),
        ("csv", None, "SHIPPED_ROWS plan_from_table", "GRAPHS read_tile_csv"),
        ("graph", None, "GRAPHS plan_default", "CSV FUSED ctypes"),
        ("auto", None, "FUSED DEFAULT", "ASM CSV GRAPHS HOPPER_KERNELS"),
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
    digest = emulated.digest_of_launches(monkeypatch, "gfx950", lambda: run(*inputs))
    emulated.assert_emulated("gfx950 fused 16x2112x7168", digest)
