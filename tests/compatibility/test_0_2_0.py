"""What 0.2.0 added to the interface, and the files that it wrote."""

import importlib
import json
import shutil

import pytest
import torch

import mxfp4_mm
from mxfp4_mm.problem import Operation, Problem, Settings, Shape, Target
from mxfp4_mm.runtime.variables import current_settings
from mxfp4_mm.strategies.registry import plan_strategy
from tests.compatibility.test_0_1_0 import RELEASED, assert_keys
from tests.helpers import assert_right, operands

FOLDER = RELEASED / "0.2.0"
RESULTS = torch.load(FOLDER / "results.pt")
NAMES = {
    "mxfp4_mm": "MXFP4Experts MXFP4Weight Plan Problem Strategy Swiglu capture_graphs convert "
    "grouped_linear linear load_pretrained precompile quantize_fp8 register_strategy",
    "mxfp4_mm.backends.triton.format": "tl_multiply tl_quantize tl_scale_offset",
    "mxfp4_mm.experts": "MXFP4Experts",
    "mxfp4_mm.problem": "Operation",
    "mxfp4_mm.routing": "Swiglu",
    "mxfp4_mm.weight": "MXFP4Weight",
}
SCHEMAS = [
    "refuse_gradient(Tensor gradient, SymInt k) -> Tensor",
    "linear(Tensor x, Tensor codes, Tensor scales, Tensor? bias, Tensor? ends, str activations) "
    "-> Tensor",
    "linear_backward(Tensor gradient, Tensor codes, Tensor scales, Tensor? ends, SymInt k) "
    "-> Tensor",
    "sort_rows(Tensor x, Tensor index, SymInt experts) -> (Tensor, Tensor, Tensor)",
    "swiglu(Tensor rows, float alpha, float? limit, float shift, bool interleaved) -> Tensor",
    "sum_rows(Tensor rows, Tensor places, Tensor weights) -> Tensor",
]
FLAGS = {
    "check": "--timeout",
    "bench": "--timeout",
    "strategies": "--strategy",
    "tune": "--timeout",
    "bundle": "--shape --run --no-run --timeout",
    "report": "--output --minutes --shape --runs --timeout --json",
    "compare": "--json",
}
SMALL = "--shape", "4x32x256"
ARGUMENTS = {
    "check": SMALL,
    "strategies": SMALL,
    "tune": SMALL,
    "compare": (FOLDER / "bench.json", FOLDER / "report.json"),
    "bundle": ("-o", "submission.py", "--no-run"),
    "inspect": ("--shape", "4x2880x512"),
}


@pytest.fixture(autouse=True)
def no_shapes_to_compile(monkeypatch):
    """A bundle's ten would take a quarter of a minute."""
    monkeypatch.setattr("mxfp4_mm.bundling.verification.TASK_SHAPES", ())


def assert_has_keys_of(new, old):
    if isinstance(old, dict):
        assert_keys(new, " ".join(old))
        for key in old:
            assert_has_keys_of(new[key], old[key])
    elif isinstance(old, list) and old and isinstance(old[0], dict):
        assert_has_keys_of(new[0], old[0])


@pytest.mark.parametrize("module", NAMES)
def test_import_paths(module):
    if "triton" in module:
        pytest.importorskip("triton")
    assert_keys(vars(importlib.import_module(module)), NAMES[module])
    assert_keys(mxfp4_mm.__all__, NAMES["mxfp4_mm"])


@pytest.mark.parametrize("schema", SCHEMAS)
def test_the_operators_schemas(schema):
    operator = getattr(torch.ops.mxfp4_mm, schema.partition("(")[0])
    assert str(operator.default._schema) == f"mxfp4_mm::{schema}"


def test_the_records_take_their_fields_in_order():
    assert Operation("fp8", True, 3, "standard")._asdict().items() >= {
        "activations": "fp8", "bias": True, "groups": 3, "layout": "standard"
    }.items()  # fmt: skip
    mine = mxfp4_mm.Strategy("mine", "summary", len, max, (Operation(),))
    assert (mine.refusal, mine.plan, mine.operations) == (len, max, (Operation(),))
    cpu = Target(torch.device("cpu"), "cpu", "cpu", 0)
    strategy, backend, kernel, run = plan_strategy(
        "default", Problem(Shape(4, 32, 256), cpu, Settings(), Operation())
    )
    assert (strategy, backend, kernel) == ("default", "torch", "float32 matmul")
    inputs = operands(4, 32, 256, device="cpu")
    assert_right(run(*inputs), *inputs)


@pytest.mark.parametrize("command", FLAGS)
def test_flags(cli, command):
    assert_keys(cli(command, "--help")[1].split(), FLAGS[command])


@pytest.mark.parametrize("command", ARGUMENTS)
def test_json_keys(cli, in_process, monkeypatch, tmp_path, command):
    if command == "inspect":
        pytest.importorskip("triton")
    monkeypatch.chdir(tmp_path)
    old = json.loads((FOLDER / "commands.json").read_text())[command]
    assert_has_keys_of(json.loads(cli(command, *ARGUMENTS[command], "--json")[1]), old)


def test_its_saved_run_is_compared_with_a_new_one(cli, tmp_path):
    new = cli("bench", *SMALL, "--runs", 2, "--json")[1]
    old = json.loads((FOLDER / "bench.json").read_text())
    assert_has_keys_of(json.loads(new), old)
    (tmp_path / "new.json").write_text(new)
    found = json.loads(cli("compare", FOLDER / "bench.json", tmp_path / "new.json", "--json")[1])
    assert [row["a_us"] for row in found["results"]] == [old["results"][0]["mean_us"]]


@pytest.mark.skipif(torch.cuda.is_available(), reason="its report and journal are a CPU's")
def test_its_report_is_resumed_from_its_journal(cli, in_process, monkeypatch, tmp_path):
    old = json.loads((FOLDER / "report.json").read_text())
    now = old["versions"] | {"mxfp4_mm": mxfp4_mm.__version__}
    monkeypatch.setattr("mxfp4_mm.harness.provenance.versions", lambda: now)
    for name in ("report.json", "tuning.json.journal"):
        shutil.copy(FOLDER / name, tmp_path)
    for _ in range(2):
        new = json.loads(cli("report", "-o", tmp_path, *SMALL, "--json")[1])
        assert_has_keys_of(new, old)
        assert all(new[key] == old[key] for key in ("checks", "tuning", "results"))
        assert new["versions"]["mxfp4_mm"] == f"0.2.0 and {mxfp4_mm.__version__}"


@pytest.mark.parametrize("extras", ["in the table", "in their copy"])
def test_its_tuning_table_opens_whole(cli, monkeypatch, tmp_path, extras):
    table = json.loads((FOLDER / "tuning.json").read_text())
    if extras == "in their copy":  # as after 0.1.0 has written the table
        del table["extras"]
        shutil.copy(FOLDER / "tuning.json.extras", tmp_path)
    (tmp_path / "tuning.json").write_text(json.dumps(table))
    monkeypatch.setenv("MXFP4_TUNING_TABLE", str(tmp_path / "tuning.json"))
    settings = current_settings()
    tiles = {str(key.shape): [*vars(config).values()][:3] for key, config in settings.tuned.items()}
    assert tiles == {
        "4x2880x512": [4, 32, 512], "32x3072x768": [32, 64, 2], "300x272x2880": [256, 128, 8]
    }  # fmt: skip
    assert [*settings.winners.values()] == ["csv"]


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("shape", "kernel"),
    [("300x272x2880", "tiled 256x128 8-bit"), ("32x3072x768", "pipelined 32x64 split 2")],
)
def test_its_tuned_kernels_run(cli, monkeypatch, shape, kernel):
    monkeypatch.setenv("MXFP4_TUNING_TABLE", str(FOLDER / "tuning.json"))
    (row,) = json.loads(cli("check", "--shape", shape, "--json")[1])
    assert (row["kernel"], row["verdict"]) == (kernel, "pass")


def test_its_pickled_weights_and_layers_give_its_results():
    pickled = torch.load(FOLDER / "pickled.pt", weights_only=False)
    assert torch.equal(pickled["weight"].dequantize(), RESULTS["values"])
    assert torch.equal(pickled["stack"].dequantize(torch.bfloat16), RESULTS["stack_values"])
    x, routing = RESULTS["x"], (RESULTS["index"], RESULTS["weights"])
    y = mxfp4_mm.linear(x, pickled["weight"], pickled["layer"].bias, activations="fp8")
    assert torch.equal(y, RESULTS["layer"])
    for name, inputs in (("layer", [x]), ("experts", [x, *routing])):
        layer, state = pickled[name], RESULTS[f"{name}_state"]
        assert torch.equal(layer(*inputs), RESULTS[name])
        torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0)
        for parameter in layer.parameters():
            parameter.zero_()
        layer.load_state_dict(state)
        assert torch.equal(layer(*inputs), RESULTS[name])


def test_its_pickled_experts_keep_the_models_own_gate():
    pytest.importorskip("transformers", reason="needs the models extra")
    experts = torch.load(FOLDER / "own_gate.pt", weights_only=False)["experts"]
    y = experts(RESULTS["x"][:, :32], RESULTS["index"] % 2, RESULTS["weights"])
    assert torch.equal(y, RESULTS["own_gate"])


@pytest.mark.parametrize(
    ("kind", "activations"),
    [("dense", "fp8"), ("conv1d", "bf16"), ("experts", "mxfp4"), ("gpt-oss", "bf16")],
)
def test_its_saved_models_give_its_logits(kind, activations):
    from tests.models.tiny import assert_near, logits

    model = mxfp4_mm.load_pretrained(FOLDER / "models" / kind)
    ours = mxfp4_mm.MXFP4Linear, mxfp4_mm.MXFP4Experts
    assert {each.activations for each in model.modules() if isinstance(each, ours)} == {activations}
    assert_near(logits(model), RESULTS["logits"][kind])
