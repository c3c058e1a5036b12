import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from mxfp4_mm import InputError, gemm, register_strategy
from mxfp4_mm.runtime import plugins
from mxfp4_mm.runtime.variables import current_settings
from mxfp4_mm.strategies.default import DEFAULT
from mxfp4_mm.strategies.registry import STRATEGIES
from submission import custom_kernel
from tests.conftest import ROOT
from tests.helpers import assert_right, operands, plugin_source

WIDE = ROOT / "tests" / "released" / "wide.py"
SMALL = "--shape", "4x32x256"


def test_the_manuals_strategy_is_a_plugin_as_it_stands(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("MXFP4_PLUGINS", str(WIDE))
    a, b, scales = inputs = operands(4, 32, 256)
    assert_right(gemm(*inputs, strategy="Wide"), *inputs)
    monkeypatch.setenv("MXFP4_STRATEGY", "1-8:wide")
    assert_right(custom_kernel((a, None, None, b, scales)), *inputs)
    assert json.loads(cli("strategies", "--json")[1])["strategies"][-1]["file"] == str(WIDE)
    assert cli("bundle", "-o", tmp_path / "s.py", "--no-compile", *SMALL)[0] == 0
    rows = json.loads(cli("check", tmp_path / "s.py", *SMALL, "--json")[1])
    assert [(row["strategy"], row["verdict"]) for row in rows] == [
        ("wide", "pass"),
        (str(tmp_path / "s.py"), "pass"),
    ]


def test_plugins_come_and_go_with_the_variable(plugin, monkeypatch, tmp_path):
    plugin("one.py", plugin_source("one"))
    (tmp_path / "my_module.py").write_text(plugin_source("Two"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MXFP4_PLUGINS", f"{os.environ['MXFP4_PLUGINS']}{os.pathsep} my_module")
    current_settings()
    assert list(STRATEGIES)[-2:] == ["one", "two"]
    monkeypatch.delenv("MXFP4_PLUGINS")
    with pytest.raises(InputError, match="got 'one'"):
        gemm(*operands(4, 32, 256), strategy="one")


@pytest.mark.parametrize("target", ["installed", "installed:MINE"])
def test_an_entry_point(monkeypatch, tmp_path, target):
    (tmp_path / "installed.py").write_text(plugin_source("shipped"))
    (info := tmp_path / "installed-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: installed\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[mxfp4_mm.strategies]\nmine = {target}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(plugins._LOADER, "has_entry_points", False)
    inputs = operands(4, 32, 256)
    try:
        assert_right(gemm(*inputs, strategy="shipped"), *inputs)
    finally:
        plugins._forget(plugins.PLUGINS["shipped"].entry)


def test_from_code_and_under_torch_compile():
    register_strategy(replace(DEFAULT, name="mine"))
    inputs = operands(4, 32, 256)
    call = torch.compile(lambda *x: gemm(*x, strategy="1-8:mine"), fullgraph=True, backend="eager")
    assert_right(call(*inputs), *inputs)
    with pytest.raises(InputError, match=r"test_plugins\.py: the strategy name 'mine' is already"):
        register_strategy(replace(DEFAULT, name="MINE"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("import aiter_that_is_absent", "it needs aiter_that_is_absent, .*bad.py line 1"),
        ("def broken(:", "SyntaxError"),
        ("raise SystemExit(0)", "it exited early"),
        ("from mxfp4_mm.strategies.asm import ASM", "defines no Strategy of its own"),
        (plugin_source("asm"), "'asm' is already taken by a built-in"),
        (plugin_source("good"), "'good' is already taken by .*good.py"),
        (plugin_source("1-4:x"), "expected a strategy's name"),
        (plugin_source("first") + "SECOND = Strategy('all', '', id, id)", "is not 'all'"),
    ],
)
def test_a_bad_plugin_gets_an_error_that_names_its_file(cli, plugin, text, message):
    plugin("good.py", plugin_source("good"))
    plugin("bad.py", text)
    for _ in range(2):  # the first attempt leaves nothing behind
        code, _, err = cli("strategies")
        assert code == 2 and re.search(f"plug-in .*bad.py: .*{message}", err), err
    assert "first" not in STRATEGIES


@pytest.mark.slow
def test_pytest_runs_the_strategy_that_the_variables_name(plugin):
    plugin("mine.py", plugin_source("mine", "a = a * 2"))
    command = [sys.executable, "-m", "pytest", "tests/test_submission.py", "-k", "4x2880x512"]
    for strategy, said in (("mine", "elements are wrong"), ("graph", "graphs need a GPU")):
        env = os.environ | {"MXFP4_STRATEGY": strategy, "CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
        assert done.returncode == 1 and said in done.stdout


@pytest.mark.gpu
def test_the_example_is_right_and_so_is_its_bundle(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("MXFP4_PLUGINS", str(ROOT / "examples" / "narrow.py"))
    inputs = operands(13, 176, 768)
    assert_right(gemm(*inputs, strategy="narrow"), *inputs)
    arguments = "--strategy", "1-16:narrow,fused", "-o", tmp_path / "s.py", *SMALL, "--json"
    assert json.loads(cli("bundle", *arguments)[1])["ran"] == ["4x32x256"]
