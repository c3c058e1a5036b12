"""The interface of 0.1.0, and the files that it wrote."""

import importlib
import json
import runpy
from pathlib import Path

import pytest
import torch

import mxfp4_mm
from mxfp4_mm.backends.choice import BACKENDS
from mxfp4_mm.strategies.registry import STRATEGIES
from tests.helpers import assert_right, operands

RELEASED = Path(__file__).parents[1] / "released"
NAMES = {
    "mxfp4_mm": "InputError MXFP4Linear Mxfp4Error UnsupportedError dequantize gemm pack_weight "
    "quantize",
    "mxfp4_mm.backends.choice": "BACKENDS two_stage_backend two_stage_refusal",
    "mxfp4_mm.errors": "InputError Mxfp4Error UnsupportedError",
    "mxfp4_mm.format": "BLOCK E2M1_VALUES NAN_SCALE SCALE_BIAS dequantize quantize",
    "mxfp4_mm.layer": "MXFP4Linear",
    "mxfp4_mm.layouts": "pack_weight shuffle_scales shuffle_weight unpack_weight unshuffle_scales "
    "unshuffle_weight",
    "mxfp4_mm.problem": "Gemm Plan Problem Settings Shape Target TuningKey",
    "mxfp4_mm.strategies.base": "Strategy",
    "mxfp4_mm.strategies.registry": "STRATEGIES plan_strategy strategy_named",
    "reference": "check_implementation generate_input ref_kernel",
    "submission": "custom_kernel",
    "task": "TestSpec input_t output_t",
    "utils": "clear_l2_cache_large make_match_reference set_seed verbose_allclose",
}
ROW = "m n k requested device strategy backend kernel largest_error verdict reason"
FLAGS = {
    "check": "--shape --strategy --json",
    "bench": "--shape --strategy --runs --plot --json",
    "strategies": "--shape --json",
    "bundle": "--output --strategy --force --json",
    "inspect": "--shape --emit --json",
    "tune": "--shape --csv --limit --runs --again --json",
}


def assert_keys(report, names):
    assert set(names.split()) - set(report) == set()


@pytest.mark.parametrize("module", NAMES)
def test_import_paths(module):
    assert_keys(vars(importlib.import_module(module)), NAMES[module])
    assert_keys(mxfp4_mm.__all__, NAMES["mxfp4_mm"])


def test_the_operators_schema():
    arguments = "Tensor a, Tensor b_shuffle, Tensor b_scale_sh, str? strategy=None"
    assert str(torch.ops.mxfp4_mm.gemm.default._schema) == f"mxfp4_mm::gemm({arguments}) -> Tensor"


@pytest.mark.parametrize("command", FLAGS)
def test_flags(cli, command):
    assert_keys(cli(command, "--help")[1].split(), FLAGS[command])


def test_json_keys(cli, tmp_path):
    def report(*arguments):
        return json.loads(cli(*arguments, "--json")[1])

    shape = "--shape", "4x32x256"
    assert_keys(report("check", *shape)[0], ROW)
    old, new = (
        json.loads((RELEASED / "bench.json").read_text()),
        report("bench", *shape, "--runs", 2),
    )
    assert_keys(new, " ".join(old))
    assert_keys(new["results"][0], " ".join(old["results"][0]))
    assert_keys(new["geometric_means"]["auto"], " ".join(old["geometric_means"]["auto"]))
    listed = report("strategies", *shape)
    assert_keys(listed, "device selected strategies auto")
    assert_keys(listed["strategies"][0], "name summary available reason")
    assert_keys(listed["auto"][0], "m n k strategy backend")


@pytest.fixture
def tiles_asked_for(monkeypatch):
    monkeypatch.setenv("MXFP4_BACKEND", "torch")
    tiles, real = [], BACKENDS["torch"].plan
    monkeypatch.setattr(
        BACKENDS["torch"], "plan", lambda problem, tile=None: tiles.append(tile) or real(problem)
    )
    return tiles


def test_the_manuals_strategy_runs_as_printed(monkeypatch, tiles_asked_for):
    monkeypatch.setitem(STRATEGIES, "wide", runpy.run_path(str(RELEASED / "wide.py"))["WIDE"])
    monkeypatch.setenv("MXFP4_STRATEGY", "wide")
    inputs = operands(4, 32, 256)
    assert_right(mxfp4_mm.gemm(*inputs), *inputs)
    assert tiles_asked_for == [(64, 256)]


def test_a_problem_is_a_shape_a_target_and_settings():
    from mxfp4_mm.problem import Problem, Settings, Shape, Target

    parts = Shape(4, 32, 256), Target(torch.device("cuda", 0), "", "sm_90", 132), Settings()
    problem = Problem(*parts)
    shape, target, settings = problem
    assert (shape, target, settings) == parts and problem[0] == shape and target.kind == "hopper"
    assert problem._replace(shape=shape._replace(m=5)).shape == (5, 32, 256)
    assert problem.tuning_key("triton")[:4] == ("sm_90", 132, "triton", shape)


def test_its_csv_names_tiles_for_m_and_for_m_rounded_up(monkeypatch, tiles_asked_for):
    monkeypatch.setenv("MXFP4_CONFIG_CSV", str(RELEASED / "tiles.csv"))
    for m in (32, 17, 16, 33, 500, 257):
        mxfp4_mm.gemm(*operands(m, 64, 256), strategy="csv")
    assert tiles_asked_for == [(128, 128), (128, 128), None, None, (64, 256), (64, 256)]


def test_its_tuning_table_steers_the_kernel(cli, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("MXFP4_TUNING_TABLE", str(RELEASED / "tuning.json"))
    (report,) = json.loads(cli("inspect", "--shape", "4x2880x512", "--json")[1])
    assert report["tuned"] and report["workgroups"] == 90
    assert_keys(report, "launches vgprs spills lds_bytes instructions scaled_mfma fp4_converts")
    assert_keys(report, "barriers occupancy compute_units bytes_needed bytes_moved config kernels")


def test_its_state_dict_and_its_pickled_layer_give_its_result():
    saved = torch.load(RELEASED / "state_dict.pt")
    loaded = mxfp4_mm.MXFP4Linear(70, 10)
    loaded.load_state_dict(saved["state_dict"])
    for layer in (loaded, torch.load(RELEASED / "layer.pt", weights_only=False)):
        assert torch.equal(layer(saved["x"]), saved["y"])
        torch.testing.assert_close(layer.state_dict(), saved["state_dict"], rtol=0, atol=0)
