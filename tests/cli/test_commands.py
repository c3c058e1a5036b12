import json
import re

import pytest
import torch

import mxfp4_mm
from mxfp4_mm import UnsupportedError, format, register_strategy
from mxfp4_mm.backends.torch.backend import torch_gemm
from mxfp4_mm.problem import Plan, Problem, Settings
from mxfp4_mm.shapes import Shape
from mxfp4_mm.strategies.base import Strategy
from mxfp4_mm.strategies.registry import STRATEGIES, plan_strategy
from mxfp4_mm.target import Target

SMALL = "--shape", "3x32x256", "--shape", "40, 48, 256"
cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="is about machines without a GPU")


def test_check_reports_what_ran(cli):
    code, out, err = cli("check", *SMALL, "--strategy", "ALL", "--json")
    reports = json.loads(out)
    assert code == 0 and "2/2" in err
    assert [r["requested"] for r in reports] == [n for n in STRATEGIES if n != "expand-blas"] * 2
    skipped = {r["requested"] for r in reports if r["verdict"] != "pass"}
    assert skipped == (set() if torch.cuda.is_available() else {"graph", "fused"})
    assert reports[5]["strategy"] == ("fused" if torch.cuda.is_available() else "default")
    assert "2 pass and 0 fail" in cli("check", *SMALL)[1]


def stale():
    results = []
    return lambda *inputs: results.append(torch_gemm(*inputs)) or results[0]


def one_buffer():
    results = []
    return lambda *inputs: results.append(torch_gemm(*inputs)) or results[0].copy_(results[-1])


@pytest.mark.parametrize("command", ["check", "bench"])
@pytest.mark.parametrize("make", [stale, one_buffer, lambda: lambda *x: torch_gemm(*x) * torch.nan])
def test_a_wrong_strategy_fails_and_is_not_timed(cli, monkeypatch, command, make):
    wrong = Strategy("wrong", "", lambda _: None, lambda _: Plan("wrong", "torch", "", make()))
    monkeypatch.setitem(STRATEGIES, "wrong", wrong)
    code, out, _ = cli(command, "--strategy", "wrong", *SMALL[:2], "--json")
    assert code == 1 and '"verdict": "fail"' in out and "mean_us" not in out
    assert "wrong FAILED on 3x32x256" in cli(command, "--strategy", "wrong", *SMALL[:2])[1]


@cpu_only
@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("_quantize_blocks", lambda real: lambda x: real((x.float() * 1.004).bfloat16())),
        ("_decode_e2m1", lambda real: lambda code: real(code).clamp(max=4)),
    ],
)
def test_check_fails_when_the_format_itself_is_broken(cli, monkeypatch, name, spoil):
    monkeypatch.setattr(format, name, spoil(getattr(format, name)))
    assert cli("check", *SMALL)[0] == 1


def test_one_strategy_that_raises_costs_only_its_own_rows(cli):
    register_strategy(Strategy("broken", "", lambda _: None, lambda _: 1 / 0))
    code, out, _ = cli("check", *SMALL, "--strategy", "all", "--json")
    failed = [row for row in json.loads(out) if row["verdict"] == "fail"]
    assert code == 1 and [row["requested"] for row in failed] == ["broken"] * 2
    assert re.match(r"ZeroDivisionError: .*, at .*test_commands.py line", failed[0]["reason"])


@pytest.mark.parametrize("command", ["check", "bench", "inspect"])
def test_too_little_memory_is_not_a_failed_check(cli, monkeypatch, command):
    for name in ("harness.trials.make_inputs", "backends.triton.inspection.inspect_problem"):
        monkeypatch.setattr(f"mxfp4_mm.{name}", lambda *_: torch.empty(2**50, dtype=torch.uint8))
    code, _, err = cli(command, "--shape", "5x32x256")
    assert code == 2 and "too little memory" in err


def test_the_version(cli):
    assert cli("--version")[:2] == (0, f"mxfp4-mm {mxfp4_mm.__version__}\n")


def test_bench_figures_agree_and_plot(cli, tmp_path, monkeypatch):
    def timed(trial, kernel, runs, seconds, is_checked=True):
        return [{3: 2, 40: 8}[trial.problem.shape.m] if is_checked else 4] * runs

    monkeypatch.setattr("mxfp4_mm.harness.trials.Trial.time", timed)
    code, out, _ = cli("bench", *SMALL, "--runs", 3, "--json", "--plot", tmp_path / "t.png")
    report = json.loads(out)
    first, _ = report["results"]
    assert code == 0 and first["baseline_passed"]
    assert (first["speedup"], first["gb_per_s"]) == (2, pytest.approx(3.04))  # 6,080 bytes in 2 µs
    assert report["geometric_means"]["auto"]["speedup"] == pytest.approx(1)
    assert (tmp_path / "t.png").read_bytes().startswith(b"\x89PNG")
    assert "geomean" in cli("bench", *SMALL, "--runs", 2)[1]


@cpu_only
def test_what_needs_a_gpu_says_so(cli):
    report = json.loads(cli("strategies", "--json")[1])
    assert [s["name"] for s in report["strategies"] if "GPU" in (s["reason"] or "")] == [
        "graph",
        "fused",
    ]
    assert {(pick["strategy"], pick["backend"]) for pick in report["auto"]} == {
        ("default", "torch")
    }
    assert "no: graphs need a GPU" in cli("strategies")[1]
    code, _, err = cli("check", "--strategy", "fused")
    assert code == 2 and "need a GPU" in err


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ("check --shape 4x32", {}, "expected MxNxK"),
        ("check --shape 0x32x64", {}, "M to be at least 1, got 0"),
        ("check --shape 4x30x64", {}, "N to be a positive multiple of 16, got 30"),
        ("bench --shape 4x32x96", {}, "K to be a positive multiple of 64, got 96"),
        ("check --shape 99999999999x32x64", {}, "fewer than 2^31"),
        ("check gone.py", {}, "cannot read the submission gone.py"),
        ("check .", {}, "Is a directory"),
        ("bench --plot /proc/x/y.png", {}, "cannot write /proc/x/y.png"),
        ("bundle -o /proc/x.py", {}, "cannot write /proc/x.py"),
        ("report -o /proc/x", {}, "cannot write /proc/x/tuning.json"),
        ("tune", {"MXFP4_TUNING_TABLE": "/proc/t.json"}, "cannot write /proc/t.json"),
        ("compare gone.json gone.json", {}, "cannot read the saved run gone.json"),
        ("check", {"MXFP4_TUNING_TABLE": "."}, "Is a directory"),
        ("check", {"MXFP4_TUNING_TABLE": "~nobody-here/t"}, "no such file"),
        ("check", {"MXFP4_PLUGINS": "gone.py"}, "gone.py: FileNotFoundError"),
        ("bench --plot x.txt", {}, "expected a .png"),
        ("check --strategy fast", {}, "--strategy: expected one of default, asm"),
        ("check", {"MXFP4_STRATEGY": "fast"}, "MXFP4_STRATEGY: expected one of default, asm"),
        ("check", {"MXFP4_BACKEND": "cuda"}, "MXFP4_BACKEND: expected one of aiter, triton"),
        ("check", {"MXFP4_ASM_MAX_M": "-1"}, "MXFP4_ASM_MAX_M: expected a whole number"),
        ("check", {"MXFP4_ASM_TILE": "16x16"}, "MXFP4_ASM_TILE: expected one of 32x128"),
        ("check --strategy csv", {"MXFP4_CONFIG_CSV": "gone.csv"}, "gone.csv: No such file"),
        ("check", {"MXFP4_TUNING_TABLE": "gone.json"}, "cannot read the tuning table gone.json"),
        ("bundle -o x.py", {"MXFP4_BACKEND": "hopper"}, "a bundle has no hopper backend"),
    ],
)
def test_bad_input_exits_2_with_its_cause(cli, monkeypatch, arguments, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    code, out, err = cli(*arguments.split())
    assert (code, out) == (2, "")
    assert message in err


@cpu_only
def test_a_shape_too_large_for_memory_is_refused(cli, monkeypatch):
    monkeypatch.setattr("os.sysconf", lambda name: 2**16)
    code, _, err = cli("check", "--shape", "40000x40000x40000")
    assert code == 2 and "cpu has 4 GiB" in err


@pytest.mark.parametrize(
    ("arch", "backend", "absent", "message"),
    [
        ("gfx90a", None, None, "a gfx942 or an NVIDIA GPU from sm_80 on, got gfx90a"),
        ("sm_75", None, None, "got sm_75"),
        ("sm_80", "hopper", None, "needs an sm_90 GPU"),
        ("sm_90", "aiter", None, "no fused kernel"),
        ("sm_80", None, "triton.backend", "Triton is not installed"),
        ("gfx950", "aiter", "aiter.backend", "aiter is not installed"),
    ],
)
def test_gpus_that_cannot_run_say_why(monkeypatch, arch, backend, absent, message):
    if absent:
        monkeypatch.setattr("mxfp4_mm.backends.base.find_spec", lambda name: None)
    target = Target(torch.device("cuda", 0), "", arch, 100)
    with pytest.raises(UnsupportedError, match=message):
        problem = Problem(Shape(4, 32, 256), target, Settings(backend=backend))
        plan_strategy("default" if absent == "aiter.backend" else "auto", problem)
