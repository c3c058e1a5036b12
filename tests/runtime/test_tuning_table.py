import json
import time

import pytest
import torch

from mxfp4_mm import InputError, UnsupportedError, gemm
from mxfp4_mm.backends.hopper.config import DirectConfig, PipelinedConfig
from mxfp4_mm.backends.torch_backend import torch_gemm
from mxfp4_mm.backends.triton.config import FusedConfig
from mxfp4_mm.harness.search import Space, search
from mxfp4_mm.problem import Problem, Settings, TuningKey
from mxfp4_mm.runtime.dispatch import plan_for
from mxfp4_mm.runtime.machine import default_device
from mxfp4_mm.runtime.tuning_table import Tuned, read_tuning_table, update_tuning_table
from mxfp4_mm.runtime.variables import current_settings, tuning_table_path
from mxfp4_mm.shapes import Shape
from mxfp4_mm.strategies.registry import plan_strategy
from mxfp4_mm.target import Target, target_of
from tests.helpers import operands

# As version 1 wrote it. Every later release must open this text.
VERSION_1 = """{"format": "mxfp4-mm tuning table", "version": 1, "entries": [
{"arch": "gfx950", "compute_units": 256, "m": 4, "n": 32, "k": 256, "kernel": "triton",
 "config": {"block_m": 8, "block_n": 64, "block_k": 512, "num_warps": 4, "num_stages": 2,
  "waves_per_eu": 0, "unroll_k": 1, "split_k": 1, "fold_k": 1, "chiplet_order": false,
  "quantize_once": false, "weight_cache_hint": "", "store_cache_hint": ""}, "microseconds": 1},
{"arch": "sm_90", "compute_units": 132, "m": 4, "n": 32, "k": 256, "kernel": "hopper-direct",
 "config": {"tile_m": 8, "tile_n": 16, "warps": 8, "split": 1}, "microseconds": 2.5},
{"arch": "sm_90", "compute_units": 132, "m": 64, "n": 32, "k": 256, "kernel": "hopper-pipelined",
 "config": {"tile_m": 64, "tile_n": 128, "split": 2, "teams": 1, "round_warps": 8, "step": 128,
  "slots": 8}, "microseconds": 3}]}"""
SHAPE = Shape(4, 32, 256)


def test_version_1_opens_and_survives_an_update(tmp_path):
    path = tmp_path / "tuning.json"
    path.write_text(VERSION_1)
    before = read_tuning_table(path)
    assert [tuned.config for tuned in before.values()] == [
        FusedConfig(8, 64, 512),
        DirectConfig(8, 16, 8),
        PipelinedConfig(64, 128, 2, 1, 8, 128, 8),
    ]
    key, tuned = TuningKey("sm_80", 108, "triton", SHAPE), Tuned(FusedConfig(), 4.0)
    update_tuning_table(path, key, tuned)
    assert read_tuning_table(path) == before | {key: tuned}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("3}]}", "3", "not JSON"),
        (VERSION_1, "[]", 'expected an object with "format"'),
        ('"version": 1', '"version": 2', "expected version 1, got 2"),
        ('"entries"', '"rows"', 'expected a list of "entries"'),
        ('"m": 64', '"m": "64"', "entry 3: m: expected int, got '64'"),
        ('"block_m": 8', '"block_m": 9', "entry 1: block_m: expected one of"),
        ('"warps": 8', '"wraps": 8', "entry 2: config: .*wraps"),
        ('"hopper-direct"', "7", "entry 2: kernel: expected str, got 7"),
    ],
)
def test_a_damaged_table_is_named_before_anything_runs(old, new, message):
    tuning_table_path().parent.mkdir(parents=True)
    tuning_table_path().write_text(VERSION_1.replace(old, new))
    with pytest.raises(InputError, match=f"tuning table .*tuning.json: {message}"):
        gemm(*operands(*SHAPE, device="cpu"))


def test_an_entry_for_an_unknown_kernel_is_skipped_and_kept(tmp_path):
    path = tmp_path / "tuning.json"
    path.write_text(VERSION_1.replace("hopper-direct", "blackwell"))
    update_tuning_table(path, TuningKey("sm_80", 108, "triton", SHAPE), Tuned(FusedConfig(), 4.0))
    with pytest.warns(UserWarning, match="unknown kernels .'blackwell'"):
        assert len(read_tuning_table(path)) == 3
    assert json.loads(path.read_text())["entries"][1]["kernel"] == "blackwell"


def test_the_cache_folder_may_start_with_a_tilde(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MXFP4_CACHE_DIR", "~/kernels")
    assert current_settings().cache_dir == str(tmp_path / "kernels")


def test_fused_plans_with_the_tables_entry():
    pytest.importorskip("triton")
    tuning_table_path().parent.mkdir(parents=True)
    tuning_table_path().write_text(VERSION_1)

    def kernel(units):
        target = Target(torch.device("cuda", 0), "", "gfx950", units)
        return plan_strategy("fused", Problem(SHAPE, target, current_settings())).kernel

    assert (kernel(256), kernel(128)) == ("8x64x512", "4x64x256")


def test_the_search_takes_the_fastest_right_candidate():
    def build(name):
        if name == "too large":
            raise UnsupportedError("no room")

        def run(*inputs):
            time.sleep({"slow": 0.08, "quick": 0.01, "wrong": 0}[name])
            return torch_gemm(*inputs) + (name == "wrong")

        return run

    problem = Problem(SHAPE, target_of(torch.device("cpu")), Settings())
    outcome = search(problem, ["slow", "wrong", "too large", "quick"], build, 3)
    assert outcome.best == "quick" and outcome.microseconds < outcome.first_microseconds
    assert [line.split(":")[0] for line in outcome.rejected] == ["'wrong'", "'too large'"]


def test_an_interrupted_run_keeps_what_it_finished_and_resumes(cli, monkeypatch):
    searched = []

    def space(problem):
        searched.append(problem.shape.m)
        if searched == [4, 8]:
            raise KeyboardInterrupt
        return Space([FusedConfig()], lambda config: torch_gemm)

    monkeypatch.setenv("MXFP4_BACKEND", "triton")
    monkeypatch.setattr("mxfp4_mm.cli.tune.fused_refusal", lambda problem: None)
    monkeypatch.setattr("mxfp4_mm.cli.tune.fused_space", space)
    command = "tune", "--shape", "4x32x256", "--shape", "8x32x256", "--runs", 2, "--json"
    assert cli(*command)[0] == 130
    assert [report["status"] for report in json.loads(cli(*command)[1])] == ["kept", "tuned"]
    assert searched == [4, 8, 8] and len(current_settings().tuned) == 2


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("triton", marks=pytest.mark.gpu),
        pytest.param("hopper", marks=pytest.mark.hopper),
    ],
)
def test_fused_runs_what_the_tuner_saved(cli, monkeypatch, backend):
    monkeypatch.setenv("MXFP4_BACKEND", backend)
    assert cli("tune", "--shape", SHAPE, "--limit", 3, "--runs", 3)[0] == 0
    (key,) = read_tuning_table(tuning_table_path())
    odd = FusedConfig(32, 32, 256) if backend == "triton" else DirectConfig(24, 48, 4)
    update_tuning_table(tuning_table_path(), key, Tuned(odd, 1.0))
    plan = plan_for("fused", SHAPE, default_device(), current_settings())
    assert plan.kernel == ("32x32x256" if backend == "triton" else "direct 24x48")
