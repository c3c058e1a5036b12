"""Plug-ins in a bundle, however they import things and whatever they call their globals."""

import runpy
import sys
from dataclasses import replace

import pytest

from mxfp4_mm import InputError
from mxfp4_mm.bundling.bundle import make_bundle
from mxfp4_mm.runtime.variables import current_settings
from tests.conftest import ROOT
from tests.helpers import assert_right, operands, plugin_source

AWKWARD = '''
"""Its names are also the package's, or Python's."""
from __future__ import annotations
import functools, os.path
import torch as t, mxfp4_mm, mxfp4_mm.layouts as shuffles
from mxfp4_mm import format, gemm as inner, register_strategy
from mxfp4_mm.format import BLOCK as GROUP, quantize as q
try:
    import absent_library as Shape
except ImportError as replace:
    Shape = None

BLOCK = 7; SETTINGS = "mine"  # é
TABLE = {}
TABLE["k"] = [BLOCK for BLOCK in (GROUP,)]
def max(*values): return "not the builtin"
def custom_kernel(data): raise AssertionError

class Plan:
    GROUP = GROUP
    torch = 3
    def dequantize(self, *parts):
        return mxfp4_mm.dequantize(*parts)

@functools.wraps(max)
def run(a, b, scales):
    global calls
    calls = 1
    from mxfp4_mm.layouts import unpack_weight
    if a is None:
        from mxfp4_mm.errors import InputError
    quantize = "a local with the name of what q stands for"
    assert (BLOCK, SETTINGS, TABLE["k"], Plan.GROUP, Shape) == (7, "mine", [32], 32, None)
    assert f"{BLOCK}/{GROUP}/{format.BLOCK}" == "7/32/32" and max(1) == "not the builtin"
    assert t.equal(unpack_weight(b, scales)[0], shuffles.unshuffle_weight(b)) and os.path.sep
    rounded = Plan().dequantize(*q(a)).to(t.bfloat16)
    return inner(rounded, b, scales, strategy="1-2:asm")

register_strategy(
    mxfp4_mm.Strategy("mine", "", lambda _: None, lambda _: mxfp4_mm.Plan("mine", "", "", run))
)
if __name__ == "__main__":
    raise AssertionError
'''


def run_bundle(tmp_path, monkeypatch, strategy):
    text = make_bundle(replace(current_settings(), strategy=strategy)).text
    (tmp_path / "bundle.py").write_text(text)
    cases = [operands(m, 32, 256, device="cpu") for m in (2, 4)]
    with monkeypatch.context() as patch:
        for name in [
            name for name in sys.modules if name.startswith(("mxfp4_mm", "plugin_", "pack"))
        ]:
            patch.setitem(sys.modules, name, None)
        kernel = runpy.run_path(str(tmp_path / "bundle.py"))["custom_kernel"]
        results = [kernel((a, None, None, b, scales)) for a, b, scales in cases]
    for result, inputs in zip(results, cases, strict=True):
        assert_right(result, *inputs)
    return text


def test_awkward_names_and_imports(plugin, tmp_path, monkeypatch):
    plugin("mine.py", AWKWARD)
    plugin("other.py", AWKWARD.replace('"mine", "",', '"other", "",'))
    plugin("unused.py", plugin_source("unused"))
    text = run_bundle(tmp_path, monkeypatch, "2:mine,other")
    assert "__main__" not in text and "unused" not in text and "# é" in text


def test_a_package_with_relative_imports(tmp_path, monkeypatch):
    (folder := tmp_path / "pack").mkdir()
    (folder / "__init__.py").write_text("from . import parts\nfrom .parts import MINE as THE_ONE\n")
    (folder / "parts.py").write_text(plugin_source("mine"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MXFP4_PLUGINS", "pack")
    assert "# ---- pack.parts ----" in run_bundle(tmp_path, monkeypatch, "mine")


@pytest.mark.slow
def test_the_example_keeps_its_kernel_and_compiles_for_gfx950(tmp_path, monkeypatch):
    emulated = pytest.importorskip("tests.backends.triton.test_emulated_code")
    if sys.modules["triton"].__version__ != "3.6.0":
        pytest.skip("the code was emulated as Triton 3.6.0 compiles it")
    monkeypatch.setenv("MXFP4_PLUGINS", str(ROOT / "examples" / "narrow.py"))
    (path := tmp_path / "b.py").write_text(
        make_bundle(replace(current_settings(), strategy="narrow")).text
    )
    names = runpy.run_path(str(path))
    problem = names["Problem"](names["Shape"](13, 176, 768), names["MI355X"], names["SETTINGS"])
    run, inputs = (
        names["plan_strategy"]("narrow", problem).run,
        emulated.meta_operands(13, 176, 768),
    )
    digest = emulated.digest_of_launches("gfx950", lambda: run(*inputs))
    emulated.assert_emulated("gfx950 example", digest)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("from mxfp4_mm.format import *", "expected the imported names"),
        ("from math import *", "expected the imported names"),
        ("import mxfp4_mm\nX = getattr(mxfp4_mm, 'gemm')", "got the module by itself"),
        ("import importlib\nimportlib.import_module('mxfp4_mm.format')", "an import statement"),
        ("def f():\n    return __import__('mxfp4_mm')", "an import statement"),
        ("def f():\n    import os, mxfp4_mm", "one import for each module"),
        ("def f():\n    from mxfp4_mm import gone\n    gone()", "mxfp4_mm has no gone"),
    ],
)
def test_an_import_that_cannot_be_flattened_is_refused(plugin, line, message):
    plugin("mine.py", plugin_source("mine") + line)
    with pytest.raises(InputError, match=rf"cannot bundle plugin_mine_*, line \d+: .*{message}"):
        make_bundle(replace(current_settings(), strategy="mine"))
