import json

import pytest
import torch

from mxfp4_mm import InputError, gemm
from mxfp4_mm.backends.cuda.direct import DirectConfig
from mxfp4_mm.backends.cuda.pipelined import PipelinedConfig
from mxfp4_mm.backends.cuda.stream_k import StreamKConfig
from mxfp4_mm.backends.triton.config import FusedConfig
from mxfp4_mm.problem import Problem, TuningKey
from mxfp4_mm.runtime.tuning_table import Tuned, TuningTable
from mxfp4_mm.runtime.variables import current_settings, tuning_table_path
from mxfp4_mm.shapes import Shape
from mxfp4_mm.strategies.registry import plan_strategy
from mxfp4_mm.target import Target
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
    before = TuningTable(path).configs
    assert [tuned.config for tuned in before.values()] == [
        FusedConfig(8, 64, 512),
        DirectConfig(8, 16, 8),
        PipelinedConfig(64, 128, 2, 1, 8, 128, 8),
    ]
    key, tuned = TuningKey("sm_80", 108, "triton", SHAPE), Tuned(FusedConfig(), 4.0)
    TuningTable(path).save_config(key, tuned)
    assert TuningTable(path).configs == before | {key: tuned}


def test_an_entry_for_the_kernel_triton_linear_is_used(tmp_path):
    config = {"block_m": 256, "block_n": 64, "block_k": 128, "num_warps": 8, "num_stages": 3}
    entry = json.loads(VERSION_1)["entries"][0] | {"kernel": "triton-linear"}
    entry |= {"config": config | {"split_k": 2}, "operation": {"layout": "standard"}}
    table = json.loads(VERSION_1) | {"entries": [], "extras": {"operations": [entry]}}
    (path := tmp_path / "tuning.json").write_text(json.dumps(table))
    (tuned,) = TuningTable(path).configs.values()
    assert tuned.config == FusedConfig(256, 64, 128, 8, 3, split_k=2)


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
    with pytest.warns(UserWarning, match="skipped entry 2, since .* no kernel 'blackwell'"):
        table = TuningTable(path)
    assert len(table.configs) == 2
    table.save_config(TuningKey("sm_80", 108, "triton", SHAPE), Tuned(FusedConfig(), 4.0))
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


@pytest.mark.parametrize("arch", ["GFX950", " MI355X", "AMD Instinct MI355X", "gfx950:sramecc+"])
def test_other_names_for_an_architecture(tmp_path, arch):
    (path := tmp_path / "t.json").write_text(VERSION_1.replace("gfx950", arch))
    assert TuningKey("gfx950", 256, "triton", SHAPE) in TuningTable(path).configs


@pytest.mark.parametrize(
    ("old", "new"), [("gfx950", "radeon"), ("gfx950", "gfx90a"), ("sm_90", "sm_80"), ("132", "0")]
)
def test_an_entry_that_can_never_match_is_named(tmp_path, old, new):
    (path := tmp_path / "t.json").write_text(VERSION_1.replace(old, new))
    with pytest.warns(UserWarning, match=f"skipped entry ., since no .*{new}"):
        assert len(TuningTable(path).configs) < 3


def test_winners_outlive_a_write_by_the_first_release(tmp_path):
    (path := tmp_path / "t.json").write_text(VERSION_1)
    key = TuningKey("gfx950", 256, "any", SHAPE)
    for name in ("csv", "asm"):
        TuningTable(path).save_winner(key, Tuned(name, 2.0))
    stored = json.loads(path.read_text())
    assert stored["version"] == 1 and stored["entries"] == json.loads(VERSION_1)["entries"]
    (copied := tmp_path / "copied.json").write_text(path.read_text())
    path.write_text(VERSION_1)  # that release keeps only the keys that it knows
    assert TuningTable(path).winners == TuningTable(copied).winners == {key: ("asm", 2.0)}
    path.unlink()
    assert TuningTable(path).winners == {}


def test_a_kernel_that_earlier_releases_lack_stands_where_they_do_not_look(tmp_path):
    key, tuned = TuningKey("sm_90", 132, "hopper", SHAPE), Tuned(StreamKConfig(64, 128), 2.0)
    TuningTable(path := tmp_path / "t.json").save_config(key, tuned)
    stored = json.loads(path.read_text())
    assert not stored["entries"] and not stored["extras"]["entries"]
    assert TuningTable(path).configs == {key: tuned}


LATER = {
    "a field": {"config": {"tile_m": 8, "tile_n": 16, "warps": 8, "later": 1}},
    "a value": {"config": {"tile_m": 8, "tile_n": 4096, "warps": 8}},
    "a shape": {"n": 100},
    "an operation": {"operation": {"activations": "bf16", "epilogue": "swiglu"}},
    "a type": {"operation": {"groups": [1, 2]}},
}


@pytest.mark.parametrize("place", ["entries", "operations"])
@pytest.mark.parametrize("what", LATER)
def test_what_a_later_release_may_write_is_skipped_and_kept(tmp_path, place, what):
    table = json.loads(VERSION_1)
    table["extras"] = {place: [entry := table["entries"][1] | {"m": 5} | LATER[what]]}
    (path := tmp_path / "t.json").write_text(json.dumps(table))
    with pytest.warns(UserWarning, match="skipped (extra entry|operation) 1, since"):
        opened = TuningTable(path)
    assert len(opened.configs) == 3
    opened.save_winner(TuningKey("gfx950", 256, "any", SHAPE), Tuned("asm", 2.0))
    assert json.loads(path.read_text())["extras"][place] == [entry]
