"""Which configurations exist, and which one a product gets. This needs no GPU."""

import itertools
import sys
from dataclasses import replace

import pytest
import torch

from benchmarks.candidates import cells_of
from mxfp4_mm import InputError, UnsupportedError
from mxfp4_mm.backends.cuda.direct import DirectConfig
from mxfp4_mm.backends.cuda.heuristic import choice_m, fit_for, ranked_configs
from mxfp4_mm.backends.cuda.pipelined import PipelinedConfig
from mxfp4_mm.backends.cuda.tiled import TiledConfig
from mxfp4_mm.problem import Problem, Settings, Shape, Target
from mxfp4_mm.strategies.registry import plan_strategy
from tests.backends.cuda.cases import GROUPED_MODES, H100, MODES, Product, product_of, variants_of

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
        ("task", (128, 4096, 4096), "tiled 128x64 split 2"),
        ("task", (4096, 4096, 4096), "tiled 256x128"),
        ("bf16", (1, 4096, 4096), "direct 8x16"),
        ("bf16", (64, 4096, 14336), "tiled 64x64 split 2"),
        ("bf16", (128, 14336, 4096), "tiled 128x128"),
        ("bf16", (1024, 4096, 4096), "tiled 256x128"),
        ("fp8", (128, 14336, 4096), "tiled 128x128 8-bit"),
        ("fp8", (1024, 4096, 14336), "tiled 256x128 8-bit"),
        ("mxfp4", (1024, 4096, 4096), "tiled 256x128"),
        ("bf16", (1, 14336, 4096), "direct 8x32"),
        ("grouped bf16", (4, 5760, 2880), "direct 8x32"),
        ("grouped fp8", (4096, 5760, 2880), "tiled 160x128 8-bit"),
    ],
    ids=str,
)
def test_the_selection_picks_the_kernels_that_were_timed(mode, shape, kernel):
    m, n, k = shape
    assert str(best(product_of(mode, n, k, groups=32), m)) == kernel


@pytest.mark.parametrize("mode", ALL_MODES)
def test_measured_winners_count_only_on_a_gpu_of_their_size(mode):
    def wins(sms):
        for (m, n, k, e), winner in fit_for("", mode).winners.items():
            problem = product_of(mode, n, k, groups=e).problem(m)
            target = replace(problem.target, compute_units=sms)
            yield ranked_configs(problem._replace(target=target))[0] == winner.for_k(k)

    assert all(wins(132)) and not all(wins(133))


@pytest.mark.parametrize("mode", ALL_MODES)
def test_every_variant_is_the_choice_on_a_shape_that_it_was_fitted_to(mode):
    """The fit keeps no others, so this fails if an estimate has been damaged."""
    unchosen = set(fit_for("", mode).variants)
    for problem in cells_of(mode, H100):
        chosen = ranked_configs(problem)[0]
        unchosen = {config for config in unchosen if config.for_k(problem.shape.k) != chosen}
    assert not unchosen


def test_every_m_is_near_its_bucket_and_there_are_few():
    buckets = {m: choice_m(m, 0) for m in range(1, 16385)}
    assert all(m <= bucket <= m * 17 / 16 + 7 for m, bucket in buckets.items())
    assert len({*buckets.values(), choice_m(2**31, 0)}) < 140


@pytest.mark.parametrize("mode", ALL_MODES)
def test_far_shapes_get_a_kernel_that_is_right_for_them(mode):
    for n, k, m in itertools.product((1, 10**6), (32, 2**18), (1, 9, 100, 300, 10**6)):
        product = product_of(mode, n, k)
        assert best(product, m).refusal(product.problem(m)) is None


@pytest.mark.parametrize("mode", ["task", "mxfp4", "grouped mxfp4"])
def test_int8_is_never_offered_since_a_trained_models_activations_do_not_fit_it(mode):
    assert {getattr(config, "bits", 16) for config in variants_of(product_of(mode, 16, 64))} == {16}


def test_integer_sums_that_could_overflow_are_refused():
    assert TiledConfig(256, 128, 8).refusal(Product(16, 232960).problem()) is None
    assert "overflow" in TiledConfig(256, 128, 8).refusal(Product(16, 233024).problem())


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
