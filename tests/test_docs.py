"""The manual's snippets run, its signatures are the real ones, and its links lead somewhere."""

import ast
import functools
import inspect
import re

import pytest
import torch

import mxfp4_mm
from mxfp4_mm.strategies.registry import STRATEGIES
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def run(*sources):
    names = {"torch": torch, "mxfp4_mm": mxfp4_mm}
    for source in sources:
        exec(source, names)
    return names


def test_the_snippets_of_the_api_run():
    assert run(*snippets("api.md"))["y"].shape == (2, 8, 100)


def test_the_snippet_of_the_experts_runs():
    (source,) = [each for each in snippets("models.md") if "MXFP4Experts" in each]
    assert run(source)["y"].shape == (5, 64)


def test_the_example_strategies_take_their_calls(monkeypatch):
    names = run(*snippets("strategies.md")[:2])
    x, w = torch.randn(4, 256).bfloat16(), torch.randn(64, 256).bfloat16()
    weight, packed = mxfp4_mm.MXFP4Weight.from_float(w), mxfp4_mm.pack_weight(w)
    for name in ("WIDE", "DENSE"):
        mxfp4_mm.register_strategy(names[name])
    assert torch.equal(mxfp4_mm.gemm(x, *packed, strategy="wide"), mxfp4_mm.gemm(x, *packed))
    expected = mxfp4_mm.linear(x, weight)
    monkeypatch.setenv("MXFP4_STRATEGY", "dense")
    assert mxfp4_mm.plan(x, weight).strategy == "dense"
    torch.testing.assert_close(mxfp4_mm.linear(x, weight), expected)


def test_the_table_of_strategies_names_them_all():
    table = (ROOT / "docs/strategies.md").read_text().partition("| Backend |")[0]
    assert set(re.findall(r"^\| `([\w-]+)` \|", table, re.M)) >= set(STRATEGIES)


@pytest.mark.parametrize(
    ("name", "parameters"),
    re.findall(r"^\| `((?:MXFP4Weight\.)?\w+)\((.*?)\)`", (ROOT / "docs/api.md").read_text(), re.M),
)
def test_a_signature_is_the_real_one(name, parameters):
    function = functools.reduce(getattr, name.split("."), mxfp4_mm)
    real = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in real.parameters.values()]
    written = ast.unparse(ast.parse(f"def f({parameters}): pass").body[0].args)
    assert f"({written})" == str(inspect.Signature(bare))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs
