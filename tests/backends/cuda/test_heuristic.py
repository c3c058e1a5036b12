"""Which configurations exist, and which one a product gets. This needs no GPU."""

import itertools
import sys

import pytest
import torch

from mxfp4_mm import InputError, UnsupportedError
from mxfp4_mm.backends.cuda.direct import DirectConfig
from mxfp4_mm.backends.cuda.heuristic import choice_m, fit_for, ranked_configs
from mxfp4_mm.backends.cuda.pipelined import PipelinedConfig
from mxfp4_mm.backends.cuda.stream_k import StreamKConfig
from mxfp4_mm.backends.cuda.tiled import TiledConfig
from mxfp4_mm.problem import Problem, Settings, Shape, Target
from mxfp4_mm.strategies.registry import plan_strategy
from tests.backends.cuda.cases import (
    ARCHS,
    GATES,
    GROUPED_MODES,
    H100,
    MODES,
    Product,
    product_of,
    variants_of,
)

SMS = 132
ALL_MODES = (*MODES, *GROUPED_MODES)


def best(product, m):
    return ranked_configs(product.problem(m))[0]


@pytest.mark.parametrize(
    ("mode", "shape", "kernel"),
    [
        ("task", (4, 2880, 512), "direct 8x16"),
        ("task", (16, 2112, 7168), "direct 16x32 split 2"),
        ("task", (32, 4096, 512), "direct 16x32"),
        ("task", (32, 2880, 512), "direct 16x16"),
        ("task", (64, 7168, 2048), "pipelined 64x128 split 2"),
        ("task", (256, 3072, 1536), "pipelined 64x192 split 2"),
    ],
    ids=str,
)
def test_the_tasks_benchmarks_get_the_kernels_that_were_timed(mode, shape, kernel):
    m, n, k = shape
    assert str(best(product_of(mode, n, k, groups=32), m)) == kernel


def test_measured_winners_count_only_on_a_gpu_of_their_size():
    def wins(sms):
        for (m, n, k), winner in fit_for(H100, "task").winners.items():
            yield best(Product(n, k, sms=sms), m) == winner.for_k(k)

    assert all(wins(132)) and not all(wins(133))


@pytest.mark.parametrize(
    ("mode", "arch", "n", "k"),
    [("bf16", "sm_90", 14336, 4096), ("fp8", "sm_90", 14336, 4096), ("bf16", "sm_80", 4096, 14336)],
)
def test_a_winner_at_one_row_and_at_eight_serves_those_between(mode, arch, n, k):
    product = product_of(mode, n, k, arch=arch)
    assert {best(product, m) for m in range(1, 9)} == {best(product, 8)}


@pytest.mark.parametrize("n", [5760, 2880])
def test_gpt_oss_gets_the_tiles_that_were_fastest_in_whole_layers(n):
    product = product_of("grouped bf16", n, 2880, groups=32, gate=GATES[0] if n == 5760 else None)
    assert {best(product, 4 * tokens) for tokens in (1, 2, 4, 8, 16)} == {DirectConfig(8, 32, 8)}
    assert {best(product, 4 * tokens).tile_n for tokens in (64, 128)} == {128}


@pytest.mark.parametrize("mode", ["grouped bf16", "grouped fp8"])
def test_a_narrow_first_product_gets_tiles_that_can_gather_its_rows(mode):
    product = product_of(mode, 768, 7168, groups=256, gate=GATES[0])
    for problem in map(product.problem, (4096, 8192, 16384, 32768, 65536)):
        config = ranked_configs(problem)[0]
        assert not config.spills(problem)
        assert problem.shape.m > 32768 or dict(config.builds(problem)[-1].macros)["GATHERS_X"]


@pytest.mark.parametrize(
    ("config", "stages"),
    [
        (TiledConfig(16, 256, step=256), 3),
        (TiledConfig(16, 128, step=256), 5),
        (TiledConfig(8, 256, slabs=2, teams=2, split=8, step=256), 4),  # for its partial sums
    ],
    ids=str,
)
def test_a_short_tile_has_a_short_ring_and_still_an_sm_to_itself(config, stages):
    (build,) = config.builds(product_of("bf16", 4096, 4096).problem())
    assert dict(build.macros)["STAGES"] == stages and 2 * build.shared_bytes > 228 * 1024


def estimate(config, m, n, k, mode="bf16", **more):
    problem = product_of(mode, n, k, **more).problem(m)
    return config.estimate(problem, fit_for(H100, mode).rates)


@pytest.mark.parametrize("sms", [78, 114, 132])
def test_the_model_counts_waves_on_any_number_of_sms(sms):
    full, over, two = (
        estimate(TiledConfig(256, 128), 256, 128 * tiles, 16384, sms=sms)
        for tiles in (sms, sms + 1, 2 * sms)
    )
    assert 1.8 * full < over < two < 1.05 * over
    shared = estimate(StreamKConfig(256, 128), 256, 128 * (sms + 1), 16384, sms=sms)
    assert full < shared < 1.2 * full


def test_the_model_knows_that_an_h100_has_no_room_for_40_clusters_of_three():
    fits, over = (estimate(TiledConfig(96, 128, split=3), 96, 128 * n, 25600) for n in (38, 40))
    assert over > 1.5 * fits


@pytest.mark.parametrize(
    ("config", "shape", "limit"),
    [
        (TiledConfig(256, 128, multicast=2), (4096, 4096, 4096), 2 * 4096**3 / 989e6),
        (DirectConfig(8, 32, 8), (1, 28672, 8192), 28672 * 8192 * 17 / 32 / 3.35e6),
    ],
    ids=["tensor cores", "memory"],
)
def test_the_model_is_near_the_limits_of_an_h100(config, shape, limit):
    assert limit < estimate(config, *shape) < 1.6 * limit


@pytest.mark.parametrize("k", [32, 1024, 2912, 25600])
@pytest.mark.parametrize("clusters", [1, 7, 66, 132])
def test_stream_k_gives_every_step_to_a_cluster_and_each_cluster_a_step(k, clusters):
    steps = -(-k // 128)
    for tiles in range(1, 300):
        busy, whole, shared, share = StreamKConfig(64, 128).schedule(tiles, clusters, k)
        assert whole + shared == tiles and busy <= clusters
        assert not shared or (whole % busy == 0 and share < steps <= busy * share / shared)
        assert whole >= busy or (busy - 1) * share < shared * steps


def test_stream_k_fills_the_gpu_where_k_is_long():
    assert StreamKConfig(96, 128).schedule(40, 132, 25600) == (132, 0, 40, 61)


def test_stream_k_leaves_a_wave_that_is_nearly_full_whole():
    shared = [StreamKConfig(144, 192).schedule(132 + more, 132, 6912)[2] for more in (90, 120)]
    assert shared == [90, 0]


def test_every_m_is_near_its_bucket_and_there_are_few():
    buckets = {m: choice_m(m, 0) for m in range(1, 16385)}
    assert all(m <= bucket <= m * 17 / 16 + 7 for m, bucket in buckets.items())
    assert len({*buckets.values(), choice_m(2**31, 0)}) < 140


@pytest.mark.parametrize(
    ("mode", "arch"), [("task", "sm_90"), *itertools.product(ALL_MODES[1:], ARCHS)]
)
def test_far_shapes_get_a_kernel_that_is_right_for_them(mode, arch):
    for n, k, m in itertools.product((1, 10**6), (32, 2**18), (1, 9, 100, 300, 10**6)):
        product = product_of(mode, n, k, arch=arch)
        config, problem = best(product, m), product.problem(m)
        assert config.refusal(problem) is None
        room = problem.target.capabilities.shared_bytes
        assert all(build.shared_bytes <= room for build in config.builds(problem))


@pytest.mark.parametrize("mode", ["task", "mxfp4", "grouped mxfp4"])
def test_int8_is_never_offered_since_a_trained_models_activations_do_not_fit_it(mode):
    assert {getattr(config, "bits", 16) for config in variants_of(product_of(mode, 16, 64))} == {16}


def test_a_stored_int8_tile_runs_with_16_bits():
    problem = Product(16, 4096).problem()
    assert TiledConfig(128, 128, 8, step=256).builds(problem) == TiledConfig(128, 128).builds(
        problem
    )


def test_the_release_can_read_what_the_tuner_may_store():
    direct = [config for config in variants_of(Product(16, 64)) if isinstance(config, DirectConfig)]
    assert max(config.tile_n for config in direct) <= 64


def test_every_released_configuration_with_a_launch_of_its_own_still_has_a_kernel():
    fields = (16, 32, 64, 128, 256), (64, 128, 192, 256), (1, 2, 4, 8), (1, 2, 4)
    count = 0
    for tile_m, tile_n, split, teams in itertools.product(*fields):
        try:
            released = PipelinedConfig(tile_m, tile_n, split, teams, 0, 128, max(2, teams))
        except InputError:
            continue
        tiled = released.as_tiled()
        assert (tiled.tile_m, tiled.tile_n, tiled.split) == (tile_m, tile_n, split)
        count += 1
    assert count > 50


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DirectConfig(8, "16;", 8), "tile_n: expected one of"),
        (lambda: PipelinedConfig(64, 128, 2, 1, 8, 256, 16), "bytes of shared memory"),
        (lambda: PipelinedConfig(64, 64, 1, 2, 8, 128, 3), "slots: expected a multiple of 2"),
        (lambda: PipelinedConfig(256, 256, 1, 1, 0, 128, 2), "expected fewer warps"),
        (lambda: TiledConfig(256, 128, step=512), "a tile that fits shared memory"),
        (lambda: TiledConfig(64, 128, split=2, multicast=2), "no multicast where K is shared"),
        (lambda: TiledConfig(64, 128, teams=2), "step to be a multiple of 128 x teams"),
        (lambda: TiledConfig(256, 256), "accumulators that fit the registers"),
    ],
)
def test_configurations_that_cannot_work_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.parametrize(("cuda", "major"), [("12.8", 12), ("13.0", 13)])
def test_without_cuda_bindings_the_advice_names_those_for_torchs_cuda(monkeypatch, cuda, major):
    """torch 2.9 brings none, and a Triton that is too old to stand in."""
    monkeypatch.setattr("torch.version.cuda", cuda)
    monkeypatch.setitem(sys.modules, "cuda", None)
    target = Target(torch.device("cuda", 0), "", "sm_90", SMS)
    with pytest.raises(UnsupportedError, match=f"pip install 'cuda-bindings=={major}.\\*'`$"):
        plan_strategy("auto", Problem(Shape(4, 32, 256), target, Settings()))
