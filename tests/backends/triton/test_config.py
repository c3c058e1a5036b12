import json
import subprocess
import sys
from dataclasses import asdict, fields

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mxfp4_mm.backends.triton.candidates import fused_candidates
from mxfp4_mm.backends.triton.config import FusedConfig, default_fused_config, k_schedule
from mxfp4_mm.errors import InputError
from mxfp4_mm.shapes import BENCHMARK_SHAPES, MAX_ELEMENTS, TASK_SHAPES, Shape
from tests.helpers import GFX950, GPUS, NVIDIA

sizes = st.integers(0, 12).flatmap(lambda bits: st.integers(1, 1 << bits))
shapes = st.builds(lambda m, n, k: Shape(m, 16 * n, 64 * k), sizes, sizes, sizes).filter(
    lambda shape: shape.n * shape.k <= MAX_ELEMENTS
)


def test_the_stored_fields_keep_their_names():
    assert list(asdict(FusedConfig())) == [
        *("block_m", "block_n", "block_k", "num_warps", "num_stages", "waves_per_eu"),
        *("unroll_k", "split_k", "fold_k", "chiplet_order", "quantize_once"),
        *("weight_cache_hint", "store_cache_hint"),
    ]


def test_settings_survive_json_and_repr():
    for config in fused_candidates(Shape(16, 2112, 7168), GFX950):
        assert FusedConfig(**json.loads(json.dumps(asdict(config)))) == config
        assert eval(repr(config)) == config


@pytest.mark.parametrize("name", [field.name for field in fields(FusedConfig)])
@pytest.mark.parametrize("value", [-1, 48, 1.0, "16", None, [16]], ids=repr)
def test_a_bad_value_is_named(name, value):
    with pytest.raises(InputError) as error:
        FusedConfig(**{name: value})
    assert str(error.value).startswith(f"{name}: expected ")
    assert str(error.value).endswith(f"got {value!r}")


@pytest.mark.parametrize("changes", [{"split_k": True}, {"chiplet_order": 1}], ids=str)
def test_booleans_and_integers_are_not_mixed_up(changes):
    with pytest.raises(InputError):
        FusedConfig(**changes)


def test_absurd_tiles_are_refused_before_compiling():
    with pytest.raises(InputError, match="bytes for each thread"):
        FusedConfig(128, 512, 2048, unroll_k=16)


@given(shapes, st.sampled_from(GPUS))
def test_candidates_are_valid_and_cover_k_with_no_idle_workgroup(shape, gpu):
    candidates = fused_candidates(shape, gpu)
    assert default_fused_config(shape, gpu) in candidates[:3]
    assert len(set(candidates)) == len(candidates) <= 60
    for config in candidates:
        split, trips, unroll = k_schedule(shape.k, config)
        share = trips * unroll * config.block_k * config.fold_k
        assert (split - 1) * share < shape.k <= split * share
        assert split <= config.split_k and unroll <= config.unroll_k
        assert split * shape.m * shape.n <= MAX_ELEMENTS


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.kind)
def test_the_tuner_varies_every_setting(gpu):
    candidates = fused_candidates(Shape(16, 2112, 7168), gpu)
    fixed = [f.name for f in fields(FusedConfig) if len({vars(c)[f.name] for c in candidates}) == 1]
    assert fixed == (["waves_per_eu"] * (gpu is NVIDIA))


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.kind)
def test_few_settings_serve_every_m(gpu):
    configs = {default_fused_config(Shape(m, 4096, 4096), gpu) for m in range(1, 5000)}
    assert len(configs) <= 10


@pytest.mark.parametrize("shape", TASK_SHAPES, ids=str)
def test_task_shapes_need_one_round_of_an_mi355x(shape):
    config = default_fused_config(shape, GFX950)
    split, trips, _ = k_schedule(shape.k, config)
    assert -(-shape.m // config.block_m) * -(-shape.n // config.block_n) * split <= 256
    assert trips == 1


def test_the_tuner_starts_with_what_was_measured_on_hardware():
    # Tile, warps, stages, waves_per_eu, split and cache hint: rank 8's, then the other log's.
    measured = [
        [(4, 128, 256, 4, 2, 1, 1, ".cg")],
        [(16, 128, 512, 4, 2, 3, 14, ".cg"), (16, 128, 512, 4, 2, 3, 7, ".cg")],
        [(16, 32, 256, 4, 3, 3, 1, ".cg"), (8, 128, 256, 4, 2, 3, 1, ".cg")],
        [(8, 128, 256, 4, 2, 2, 1, "")],
        [(16, 128, 512, 4, 2, 2, 1, ".cg")],
        [(16, 256, 512, 8, 2, 2, 1, "")],
    ]
    for shape, rows in zip(BENCHMARK_SHAPES, measured, strict=True):
        first = [FusedConfig(*row[:6], split_k=row[6], weight_cache_hint=row[7]) for row in rows]
        candidates = fused_candidates(shape, GFX950)
        assert candidates[: len(rows)] == first
        assert default_fused_config(shape, GFX950) in candidates[: len(rows) + 1]


def test_importing_the_settings_leaves_triton_alone():
    code = "import sys, mxfp4_mm.backends.triton.config, mxfp4_mm.cli.inspect\n"
    subprocess.run([sys.executable, "-c", code + "assert 'triton' not in sys.modules"], check=True)
