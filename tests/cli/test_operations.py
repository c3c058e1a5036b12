"""The commands on other calls than the task's."""

import json

import pytest
import torch

from mxfp4_mm import MXFP4Weight, plan
from mxfp4_mm.backends.triton.config import FusedConfig, default_linear_config
from mxfp4_mm.runtime.variables import forget_settings
from tests.harness.pretend import pretend_times

SHAPE = "--shape", "5x20x70"
PLUGIN = """
from mxfp4_mm import Plan, Strategy
from mxfp4_mm.backends.torch.family import torch_linear

def plan(problem):
    return Plan("mine", "torch", "mine", lambda *given: torch_linear({}, *given))

MINE = Strategy("mine", "", lambda _: None, plan, accepts=lambda it: it.layout == "standard")
"""
RIGHT = PLUGIN.format("problem.operation.activations")


@pytest.fixture
def report(cli, in_process):
    return lambda *arguments: json.loads(cli(*arguments, "--json")[1])


@pytest.fixture
def model(tmp_path):
    from tests.models.tiny import MODELS, transformers

    config = transformers.AutoConfig.for_model("qwen3_moe", **MODELS["qwen3_moe"], dtype="float16")
    config.architectures, config.num_experts_per_tok = ["Qwen3MoeForCausalLM"], 2
    config.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("options", "operation"),
    [
        (("--activations", "FP8"), ["fp8", False, 1, "standard", "bfloat16", False]),
        (("--dtype", "fp16"), ["bf16", False, 1, "standard", "float16", False]),
        (
            ("--experts", 3, "--activations", "mxfp4"),
            ["mxfp4", False, 3, "standard", "bfloat16", True],
        ),
    ],
)
def test_check_judges_every_strategy_that_takes_the_call(report, plugin, options, operation):
    plugin("mine.py", PLUGIN.format("'bf16'"))
    rows = {row["requested"]: row for row in report("check", *SHAPE, *options, "--strategy", "all")}
    assert [*rows["auto"]["operation"].values()] == operation and rows["auto"]["k"] == 96
    verdicts = [rows[name]["verdict"] for name in ("auto", "asm", "mine")]
    assert verdicts == ["pass", "skipped", "pass" if operation[0] == "bf16" else "fail"]


def test_runs_of_two_operations_on_one_shape_are_not_mixed_up(cli, report, tmp_path):
    for name in ("bf16", "fp8"):
        run = report("bench", *SHAPE, "--activations", name, "--runs", 2)
        assert run["results"][0]["speedup"] > 0 and run["results"][0]["baseline_passed"]
        (tmp_path / name).write_text(json.dumps(run))
    assert "5x20x96 fp8" in cli("compare", tmp_path / "fp8", tmp_path / "fp8")[1]
    assert "no strategy on the same shape" in cli("compare", tmp_path / "bf16", tmp_path / "fp8")[2]


def test_strategies_shows_what_a_route_leaves_to_auto(report, monkeypatch):
    monkeypatch.setenv("MXFP4_STRATEGY", "1-8:asm")
    for activations, name in (("bf16", "auto"), ("mxfp4", "asm")):
        listed = report("strategies", *SHAPE, "--activations", activations)
        assert (listed["routes"][0]["strategy"], listed["auto"][0]["strategy"]) == (name, "fused")


def test_inspect_compiles_linear_and_describes_its_launches(report, tmp_path):
    pytest.importorskip("triton")
    (row,) = report("inspect", *SHAPE, "--experts", 2, "--activations", "fp8", "--emit", tmp_path)
    assert [each["name"] for each in row["kernels"]] == [
        "fp8_quantize_kernel",
        "mxfp4_linear_kernel",
    ]
    assert row["scaled_mfma"] > 0 and row["bytes_needed"] == 2 * 5 * (96 + 20) + 2 * 20 * 51
    emitted = json.loads((tmp_path / "5x20x96-fp8-2-experts.json").read_text())
    assert emitted["inputs"] == ["x", "codes", "scales", "ends"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU gets more values of M")
def test_a_report_tunes_a_models_layers_and_the_model_takes_the_winners(
    report, plugin, model, tmp_path, monkeypatch
):
    plugin("mine.py", RIGHT)
    times = {"mine": 1.0, "fused": 2.0}
    pretend_times(monkeypatch, times.get)
    state = report("report", "--model", model, "-o", tmp_path / "out", "--runs", 2)
    assert not state["failures"] and {row["winner"] for row in state["tuning"]} == {"mine"}
    layers = {(r["n"], r["k"], r["operation"]["groups"], r["m"]) for r in state["tuning"]}
    sizes = [(64, 64, 1, 1), (64, 64, 12, 2), (64, 32, 12, 2)]
    assert layers == {(n, k, e, m * rows) for n, k, e, rows in sizes for m in (1, 16, 128)}
    monkeypatch.setenv("MXFP4_TUNING_TABLE", str(tmp_path / "out" / "tuning.json"))
    forget_settings()
    weight = MXFP4Weight.from_float(torch.ones(64, 64))
    assert {plan(torch.ones(m, 64).half(), weight).strategy for m in (1, 5, 50)} == {"mine"}
    assert plan(torch.ones(5, 64).bfloat16(), weight).strategy == "fused"


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", pytest.param("hopper", marks=pytest.mark.hopper)])
def test_a_layer_runs_the_kernel_that_was_tuned_for_it(report, monkeypatch, backend):
    monkeypatch.setenv("MXFP4_BACKEND", backend)
    monkeypatch.setattr(  # since its own neighbours may have the same tile, and so the same name
        "mxfp4_mm.backends.triton.family.linear_candidates",
        lambda it: [default_linear_config(it), *(FusedConfig(32, n, 128, 4, 2) for n in (32, 64))],
    )
    weight = MXFP4Weight.from_float(torch.ones(200, 512)).to("cuda")
    x = torch.ones(16, 512, dtype=torch.bfloat16, device="cuda")
    untuned, times = plan(x, weight).kernel, {}
    pretend_times(monkeypatch, lambda config: times.setdefault(config, max(3 - len(times), 1)))
    (row,) = report(
        "tune", "--shape", "16x200x512", "--activations", "bf16", "--limit", 3, "--runs", 2
    )
    assert (row["tried"], row["rejected"], row["best_us"]) == (3, 0, 1.0)
    assert plan(x[:12], weight).kernel == plan(x, weight).kernel != untuned


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("check", "--activations", "int8"), "expected one of bf16, fp8, mxfp4"),
        (("check", "--dtype", "float32"), "--dtype: expected bfloat16 or float16"),
        (("check", "--dtype", "fp16", "--shape", "4x0x32"), "expected N to be at least 1"),
        (("check", "--dtype", "fp16", *SHAPE, "--strategy", "asm"), "leaves it to auto"),
        (("check", "--dtype", "fp16", "submission.py"), "computes only the task's call"),
        (("tune", "--dtype", "fp16", "--csv", "tiles.csv"), "has only the task's call"),
        (("bench", "--model", "gpt2", *SHAPE), "leave out --shape"),
        (("strategies", "--model", "tests"), "--model"),
    ],
)
def test_bad_options_are_named(cli, arguments, message):
    code, _, err = cli(*arguments)
    assert code == 2 and message in err
