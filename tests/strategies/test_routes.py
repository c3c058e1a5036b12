import json
import runpy

import pytest

from mxfp4_mm import InputError, UnsupportedError, gemm
from mxfp4_mm.bundling.bundle import make_bundle
from mxfp4_mm.problem import Operation, Problem, Settings
from mxfp4_mm.shapes import Shape
from mxfp4_mm.strategies.registry import plan_strategy, routes_named
from mxfp4_mm.target import target_of
from tests.helpers import assert_right, operands

CPU = target_of(operands(1, 16, 64, device="cpu")[0].device)
ROUTES = " 16 x 64 x 256 : CSV, 1-32:asm,, 300-:csv, 64:Asm, default"
TAKEN = {
    (16, 64, 256): "csv",
    (16, 32, 256): "asm",
    (1, 64, 256): "asm",
    (32, 64, 256): "asm",
    (33, 64, 256): "default",
    (64, 64, 256): "asm",
    (299, 64, 256): "default",
    (300, 64, 256): "csv",
}


@pytest.mark.parametrize("text", [ROUTES, "default," + ROUTES.removesuffix("default")])
def test_the_first_match_counts_and_a_bare_name_takes_the_rest(text):
    problems = {shape: Problem(Shape(*shape), CPU, Settings()) for shape in TAKEN}
    assert {shape: plan_strategy(text, p).strategy for shape, p in problems.items()} == TAKEN


def test_a_bundle_takes_the_same_routes(tmp_path, monkeypatch):
    text = ",".join(map(str, routes_named(ROUTES)))
    (tmp_path / "b.py").write_text(make_bundle(Settings(text)).text)
    bundle = runpy.run_path(str(tmp_path / "b.py"))
    plans = {s: bundle["plan_for"](text, s, CPU.device, bundle["SETTINGS"]) for s in TAKEN}
    assert {shape: plan.strategy for shape, plan in plans.items()} == TAKEN


def test_in_the_variable_and_in_a_call(monkeypatch):
    monkeypatch.setenv("MXFP4_STRATEGY", "5-:graph")
    inputs = operands(4, 32, 256, device="cpu")
    assert_right(gemm(*inputs), *inputs)
    with pytest.raises(UnsupportedError, match="its route is 4:graph, and graphs need a GPU"):
        gemm(*inputs, strategy="4:graph")


def test_the_commands_show_each_shapes_route(cli, monkeypatch):
    monkeypatch.setenv("MXFP4_STRATEGY", "1-8:asm,4x32x256:csv")
    shapes = "--shape", "4x32x256", "--shape", "9x32x256"
    _, out, err = cli("strategies", *shapes, "--json")
    assert [row["route"] for row in json.loads(out)["routes"]] == ["1-8:asm", "auto"]
    assert json.loads(out)["unreachable_routes"] == ["4x32x256:csv"] and "never match" in err
    assert "1-8:asm" in cli("strategies", *shapes)[1]
    assert json.loads(cli("check", *shapes, "--json")[1])[0]["strategy"] == "asm"


@pytest.mark.parametrize(
    ("text", "dead"),
    [
        ("1-64:asm,16:csv", "16:csv"),
        ("9-:csv,1-8:asm,fused", "fused"),
        ("1-8:asm,9-16:csv,4-12:fused", "4-12:fused"),
        ("asm,csv", "csv"),
        ("4x32x256:asm,4x32x256:csv", "4x32x256:csv"),
    ],
)
def test_a_route_that_can_never_match_is_reported(text, dead):
    with pytest.warns(UserWarning, match=f"the route {dead} can never match") as seen:
        routes_named(text)
    assert len(seen) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("text", ["4x32x256:asm,4:csv", "1-8:asm,10-16:csv,4-12:fused", "-8:asm"])
def test_a_route_that_can_match_is_not(text):
    assert routes_named(text)[-1].strategy == "auto"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("32-1:asm", "can never match"),
        ("0:asm", "can never match"),
        ("4x30x64:asm", "N to be a positive multiple of 16"),
        ("4x32:asm", "expected MxNxK, M, or a range"),
        ("asm:1-32", "expected MxNxK, M, or a range"),
        ("1-32:fast", "expected one of .* got 'fast'"),
        (",", "expected one of"),
    ],
)
def test_a_bad_route_is_named(text, message):
    with pytest.raises(InputError, match=f"MXFP4_STRATEGY: .*{message}"):
        routes_named(text, "MXFP4_STRATEGY")


def test_a_strategy_is_handed_only_the_operations_that_it_declares():
    problem = Problem(Shape(4, 32, 256), CPU, Settings(), Operation(activations="fp8"))
    with pytest.raises(UnsupportedError, match=r"asm does not compute .*fp8"):
        plan_strategy("asm", problem)
    assert problem.tuning_key("triton") != Problem(*problem).tuning_key("triton")
