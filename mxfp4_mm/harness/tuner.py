"""What the tuner searches: the configurations of `fused` and of plug-ins, tiles, and strategies.

Its problems have settings without tables, so their `fused_choice` is the built-in one.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mxfp4_mm.backends.aiter.faults import tile_fault
from mxfp4_mm.backends.choice import BACKENDS, two_stage_backend
from mxfp4_mm.backends.families import family_for
from mxfp4_mm.harness.entrants import Entrant, can_run_in_a_worker, check_and_time
from mxfp4_mm.harness.jobs import Build, Built, Row, strategy_kernel, warm_job, with_tables
from mxfp4_mm.harness.saved_runs import standing
from mxfp4_mm.harness.search import Candidate, Outcome, Search
from mxfp4_mm.harness.trials import as_custom_kernel
from mxfp4_mm.harness.worker import JobError, Runner
from mxfp4_mm.layouts import round_up
from mxfp4_mm.problem import Problem
from mxfp4_mm.runtime.dispatch import plan_for
from mxfp4_mm.runtime.plugins import PLUGINS
from mxfp4_mm.runtime.tile_csv import update_tile_csv
from mxfp4_mm.runtime.tuning_table import Tuned, TuningTable
from mxfp4_mm.runtime.variables import current_settings, forget_settings
from mxfp4_mm.strategies.auto import untuned_choice
from mxfp4_mm.strategies.candidates import config_key, listed_configs
from mxfp4_mm.strategies.csv import SHIPPED_ROWS
from mxfp4_mm.strategies.fused import fused_choice, fused_refusal
from mxfp4_mm.strategies.registry import STRATEGIES
from mxfp4_mm.tiles import ASM_TILES, Tile, TileRow, asm_kernel_name, find_tile_row, tile_of_kernel


def _precompile_fused(build: Build, config: Any, problem: Problem) -> None:
    if precompile := fused_choice(problem)[0].precompile:
        precompile([(problem, config)])


def _fused_kernel(config: Any, problem: Problem) -> Built:
    return {}, as_custom_kernel(fused_choice(problem)[0].build(problem, config)[1], problem)


def _tile_kernel(tile: Tile, problem: Problem) -> Built:
    _, run = BACKENDS[two_stage_backend(problem)].plan(problem, tile)
    return {}, as_custom_kernel(run, problem)


def _raced_kernel(name: str, problem: Problem) -> Built:
    forget_settings()  # the table may have changed since this worker last read it
    return strategy_kernel(name, problem)


def _own_kernel(value: tuple[str, str], problem: Problem) -> Built:
    """A strategy, with its configuration as JSON, planned as if that had been tuned."""
    name, text = value
    settings = current_settings()
    tuned = {**settings.tuned, config_key(name, problem): json.loads(text)}
    problem = problem._replace(settings=replace(settings, tuned=tuned))
    return {}, as_custom_kernel(plan_for(problem, name).run, problem)


def _listing_job(name: str, problem: Problem) -> list[str]:
    problem = with_tables(problem)
    return [] if STRATEGIES[name].refusal(problem) else [*listed_configs(STRATEGIES[name], problem)]


def _of_strategy(name: str, label: str, value: Any, build: Build, problem: Problem) -> Candidate:
    in_process = not can_run_in_a_worker(name)
    compiles = problem.target.device.type == "cuda" and not in_process
    return Candidate(label, value, build, warm_job if compiles else None, in_process)


def config_candidates(problem: Problem) -> list[Candidate]:
    """Those of `fused`, the built-in one first. It has none where it has nothing to choose."""
    family = None if fused_refusal(problem) else family_for(problem)
    if not (family and family.candidates):
        return []
    configs = dict.fromkeys([family.default(problem), *family.candidates(problem)])
    return [Candidate(repr(each), each, _fused_kernel, _precompile_fused) for each in configs]


def own_candidates(search: Search, problem: Problem) -> dict[str, list[Candidate]]:
    """What each strategy lists for the problem. One whose list fails is left out of the race."""
    found = {}
    for name, strategy in STRATEGIES.items():
        if strategy.candidates is None or not strategy.takes(problem.operation):
            continue
        label, runner = (
            strategy_label(name),
            search.timer if can_run_in_a_worker(name) else Runner(),
        )
        try:
            texts = runner.run(_listing_job, name, problem)
        except JobError as failure:
            search.journal.record(problem, label, failure.reason)
            continue
        if texts:
            found[name] = [
                _of_strategy(name, f"{label} {text}", (name, text), _own_kernel, problem)
                for text in texts
            ]
    return found


def tile_candidates(problem: Problem) -> list[Candidate]:
    """aiter's tiles that are right for the shape, smallest first."""
    m, n, _ = problem.shape
    return [
        Candidate("tile {}x{}".format(*tile), tile, _tile_kernel)
        for tile in sorted(ASM_TILES, key=lambda tile: tile[0] * tile[1])
        if tile[0] <= 2 * round_up(m, 32) and not tile_fault(tile, n)
    ]


def source_label(what: str, file: str) -> str:
    """A file that has been edited counts as a new entrant."""
    if not Path(file).is_file():
        return what
    return f"{what} (source {hashlib.sha256(Path(file).read_bytes()).hexdigest()[:8]})"


def strategy_label(name: str) -> str:
    return source_label(f"strategy {name}", PLUGINS[name].file if name in PLUGINS else "")


def strategy_candidates(problem: Problem) -> list[Candidate]:
    """A plug-in's refusal is its own code, so that runs in the worker."""
    return [
        _of_strategy(name, strategy_label(name), name, _raced_kernel, problem)
        for name, strategy in STRATEGIES.items()
        if name != "auto" and strategy.takes(problem.operation)
        if name in PLUGINS or not strategy.refusal(problem)
    ]


def tune_configs(
    search: Search, problem: Problem, table: Path, name: str, candidates: Sequence[Candidate]
) -> Outcome:
    """Search the candidates of `fused` or of a plug-in. The first is what runs untuned."""
    outcome = search.best(problem, candidates, candidates[0].value)
    if best := outcome.best:
        if name == "fused":
            key, config = problem.tuning_key(fused_choice(problem)[0].backend), best
        else:
            key, config = config_key(name, problem), json.loads(best[1])
        TuningTable(table).save_config(key, Tuned(config, outcome.times[best]))
        search.journal.of(problem).pop(strategy_label(name), None)  # its time is out of date
    return outcome


def tune_tile(search: Search, problem: Problem, csv: Path, limit: int) -> Outcome:
    """A tie goes to the shipped row's tile, or else to the smallest."""
    shape, target, _ = problem
    candidates, shipped = tile_candidates(problem)[:limit], find_tile_row(SHIPPED_ROWS, shape)
    tiles = [each.value for each in candidates]
    built_in = shipped and tile_of_kernel(shipped.kernel)
    outcome = search.best(
        problem, candidates, built_in if built_in in tiles else min(tiles, default=None)
    )
    if outcome.best:
        row = TileRow(shape, asm_kernel_name(outcome.best), target.compute_units, target.arch)
        update_tile_csv(csv, row, outcome.times[outcome.best])
    return outcome


def race(search: Search, problem: Problem, table: Path) -> Outcome:
    """Time every strategy as it is tuned now, and save the winner for `auto`."""
    outcome = search.best(problem, strategy_candidates(problem), untuned_choice(problem).name)
    if outcome.best:
        tuned = Tuned(outcome.best, outcome.times[outcome.best])
        TuningTable(table).save_winner(problem.race_key(), tuned)
    return outcome


def race_files(
    search: Search, problem: Problem, winner: str, files: Sequence[Entrant]
) -> list[Row]:
    """Time files in turns with the winner. They only race, since `auto` cannot take a file."""
    runner = search.timer if can_run_in_a_worker(winner) else Runner()
    entrants = [Entrant(winner, runner, _raced_kernel), *files]
    ours, *rows = check_and_time(entrants, problem, 3 * search.runs, search.seconds)
    for row in rows:
        if "mean_us" in row and "mean_us" in ours:
            row |= {"winner_us": ours["mean_us"], "standing": standing(row, ours)}
    return rows
