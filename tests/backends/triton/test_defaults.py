"""What the default configurations cost on models' layers, for GPUs that need not be present."""

import pytest
import torch

pytest.importorskip("triton")

from mxfp4_mm.backends.triton.config import k_schedule
from mxfp4_mm.backends.triton.family import TRITON
from mxfp4_mm.backends.triton.inspection import inspect_problem, summarize
from mxfp4_mm.problem import Problem, Settings
from mxfp4_mm.shapes import MAX_ELEMENTS, TASK_SHAPES, Shape
from mxfp4_mm.target import MI355X, Target
from tests.backends.triton.test_linear import LAYERS, default_tiles, layer
from tests.test_linear import MODES

MI300X = Target(torch.device("meta"), "", "gfx942", 304)


def task(*shape, target=MI355X):
    return Problem(Shape(*shape), target, Settings())


def assert_fits(problem):
    report = summarize(inspect_problem(problem, TRITON.default(problem)))
    assert report["spills"] == 0, problem.label
    assert report["lds_bytes"] <= problem.target.capabilities.shared_bytes, problem.label


def name_of(value):
    return f"{value.target.arch} {value.label}" if isinstance(value, Problem) else None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "most_us", "most_reads"),
    [
        (layer(MI355X, "mxfp4", 4096, 8192, 8192), 30, 16),
        (layer(MI355X, "mxfp4", 1, 4096, 14336), 5, 1),
        (layer(MI355X, "bf16", 1, 4096, 14336), 5, 1),
        (layer(MI300X, "bf16", 1, 4096, 14336), 11, 1),
        (task(4096, 8192, 8192), 30, 32),
        (task(128, 8192, 28672), 12, 1),
        (task(256, 4096, 14336), 6, 2),
        (task(4096, 8192, 8192, target=MI300X), 1000, 32),
    ],
    ids=name_of,
)
def test_the_issue_floor_is_not_bought_with_traffic_or_idle_units(problem, most_us, most_reads):
    report = summarize(inspect_problem(problem, TRITON.default(problem)))
    assert 0 < report["issue_floor_us"] <= most_us and report["spills"] == 0
    assert report["weight_reads"] <= most_reads
    assert report["waves"] >= 4 * problem.target.compute_units


@pytest.mark.slow
@pytest.mark.parametrize("activations", MODES)
@pytest.mark.parametrize("target", [MI355X, MI300X], ids=lambda target: target.arch)
def test_no_default_tile_of_linear_spills(target, activations):
    for problem in default_tiles(target, activations):
        assert_fits(problem)


@pytest.mark.slow
@pytest.mark.parametrize("target", [MI355X, MI300X], ids=lambda target: target.arch)
def test_no_default_tile_of_the_tasks_call_spills(target):
    problems = [task(2**power, n, k, target=target) for n, k, _ in LAYERS for power in range(5, 14)]
    problems += [task(*shape, target=target) for shape in TASK_SHAPES]
    for problem in {TRITON.default(each): each for each in problems}.values():
        assert_fits(problem)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_the_default_tiles_of_nvidia_fit_and_do_not_spill(arch):
    target = Target(torch.device("meta"), "", arch, 84)
    for m in (16, 32, 4096):
        assert_fits(task(m, 4096, 4096, target=target))
        for activations in MODES:
            assert_fits(layer(target, activations, m, 4096, 4096))


@pytest.mark.parametrize("activations", MODES)
@pytest.mark.parametrize("arch", ["gfx950", "gfx942", "sm_80"])
def test_few_configurations_serve_every_m_and_no_part_of_k_is_empty(arch, activations):
    target = Target(torch.device("meta"), "", arch, 256)
    for n, k, experts in (*LAYERS, (1, 32, 0), (64, 65536, 2)):
        sizes = [*range(1, 40), *range(40, 5000, 97), MAX_ELEMENTS // max(n, k)]
        problems = [layer(target, activations, m, n, k, experts) for m in sizes]
        assert len({TRITON.default(problem) for problem in problems}) <= 10
        for problem in (problems[0], problems[50], problems[-1]):
            candidates = TRITON.candidates(problem)
            assert candidates[0] == TRITON.default(problem) and len(candidates) <= 50
            for config in candidates:
                split, trips, _ = k_schedule(k, config)
                assert (split - 1) * trips * config.block_k < k <= split * trips * config.block_k
                assert split * problem.shape.m * n <= MAX_ELEMENTS


def test_large_layers_quantize_x_once_and_keep_tiles_on_a_chiplet():
    for problem in (layer(MI355X, "mxfp4", 512, 4096, 4096), task(512, 4096, 4096)):
        config = TRITON.default(problem)
        assert config.quantize_once and config.chiplet_order
