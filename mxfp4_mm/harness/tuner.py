"""What the tuner searches: the configurations of `fused`, aiter's tiles, and the strategies.

Its problems have settings without tables, so their `fused_choice` is the built-in one.
"""

import hashlib
from pathlib import Path
from typing import Any

from mxfp4_mm.backends.aiter.faults import tile_fault
from mxfp4_mm.backends.choice import BACKENDS, two_stage_backend
from mxfp4_mm.backends.families import family_for
from mxfp4_mm.harness.entrants import can_run_in_a_worker
from mxfp4_mm.harness.jobs import Row, judge, strategy_job
from mxfp4_mm.harness.search import Candidate, Outcome, Search
from mxfp4_mm.harness.trials import as_custom_kernel
from mxfp4_mm.layouts import round_up
from mxfp4_mm.problem import Problem
from mxfp4_mm.runtime.plugins import PLUGINS
from mxfp4_mm.runtime.tile_csv import update_tile_csv
from mxfp4_mm.runtime.tuning_table import Tuned, TuningTable
from mxfp4_mm.runtime.variables import forget_settings
from mxfp4_mm.strategies.auto import untuned_choice
from mxfp4_mm.strategies.fused import fused_choice, fused_refusal
from mxfp4_mm.strategies.registry import STRATEGIES
from mxfp4_mm.tiles import ASM_TILES, Tile, TileRow, asm_kernel_name


def _precompile_job(config: Any, problem: Problem) -> None:
    if precompile := fused_choice(problem)[0].precompile:
        precompile([(problem, config)])


def _config_job(config: Any, problem: Problem, runs: int, seconds: float) -> Row:
    _, run = fused_choice(problem)[0].build(problem, config)
    return judge(as_custom_kernel(run, problem), problem, runs, seconds)


def _tile_job(tile: Tile, problem: Problem, runs: int, seconds: float) -> Row:
    _, run = BACKENDS[two_stage_backend(problem)].plan(problem, tile)
    return judge(as_custom_kernel(run, problem), problem, runs, seconds)


def race_job(name: str, problem: Problem, runs: int, seconds: float) -> Row:
    forget_settings()  # the table may have changed since this worker last read it
    return strategy_job(name, problem, runs, seconds)


def config_candidates(problem: Problem) -> list[Candidate]:
    """There are none where `fused` cannot run, or has nothing to choose."""
    family = None if fused_refusal(problem) else family_for(problem)
    configs = family.candidates(problem) if family and family.candidates else ()
    return [Candidate(repr(config), config, _config_job, _precompile_job) for config in configs]


def tile_candidates(problem: Problem) -> list[Candidate]:
    """aiter's tiles that are right for the shape, smallest first."""
    m, n, _ = problem.shape
    return [
        Candidate("tile {}x{}".format(*tile), tile, _tile_job)
        for tile in sorted(ASM_TILES, key=lambda tile: tile[0] * tile[1])
        if tile[0] <= 2 * round_up(m, 32) and not tile_fault(tile, n)
    ]


def strategy_label(name: str) -> str:
    """A plug-in that has been edited counts as a new strategy."""
    if name in PLUGINS and (file := Path(PLUGINS[name].file)).is_file():
        return f"strategy {name} (source {hashlib.sha256(file.read_bytes()).hexdigest()[:8]})"
    return f"strategy {name}"


def strategy_candidates(problem: Problem) -> list[Candidate]:
    """A plug-in's refusal is its own code, so that runs in the worker."""
    return [
        Candidate(strategy_label(name), name, race_job, in_process=not can_run_in_a_worker(name))
        for name, strategy in STRATEGIES.items()
        if name != "auto" and strategy.takes(problem.operation)
        if name in PLUGINS or not strategy.refusal(problem)
    ]


def tune_kernel(search: Search, problem: Problem, table: Path, limit: int) -> Outcome:
    """A search that ran out of time is saved only if it timed the built-in choice."""
    family, built_in = fused_choice(problem)
    outcome = search.best(problem, config_candidates(problem)[:limit], built_in)
    if outcome.best and (outcome.complete or built_in in outcome.times):
        tuned = Tuned(outcome.best, outcome.times[outcome.best])
        TuningTable(table).save_config(problem.tuning_key(family.backend), tuned)
        search.journal.of(problem).pop(strategy_label("fused"), None)  # its time is out of date
    return outcome


def tune_tile(search: Search, problem: Problem, csv: Path, limit: int) -> Outcome:
    shape, target, _ = problem
    outcome = search.best(problem, tile_candidates(problem)[:limit], None)
    if outcome.best:
        row = TileRow(shape, asm_kernel_name(outcome.best), target.compute_units, target.arch)
        update_tile_csv(csv, row, outcome.times[outcome.best])
    return outcome


def race(search: Search, problem: Problem, table: Path) -> Outcome:
    """Time every strategy, `fused` as it is tuned now, and save the winner for `auto`."""
    built_in = untuned_choice(problem).name
    outcome = search.best(problem, strategy_candidates(problem), built_in)
    if outcome.best and (outcome.complete or built_in in outcome.times):
        tuned = Tuned(outcome.best, outcome.times[outcome.best])
        TuningTable(table).save_winner(problem.race_key(), tuned)
    return outcome
