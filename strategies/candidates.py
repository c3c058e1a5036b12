"""The configurations that a strategy lists, and the one that a problem gets."""

import json
import warnings
from typing import Any

from mxfp4_mm.errors import InputError
from mxfp4_mm.problem import Plan, Problem, TuningKey
from mxfp4_mm.strategies.base import Strategy

OWN_CONFIG = "strategy "  # with its name, the backend in the key of a strategy's own configuration


def config_key(name: str, problem: Problem) -> TuningKey:
    """Where `Settings.tuned` has a strategy's own configuration."""
    return problem.tuning_key(OWN_CONFIG + name.lower())


def _as_text(config: object) -> str:
    if not isinstance(config, dict):
        raise TypeError(f"one is {config!r}")
    return json.dumps(config, sort_keys=True, allow_nan=False)


def listed_configs(strategy: Strategy, problem: Problem) -> dict[str, dict[str, Any]]:
    """Its candidates in their order, each under its JSON text."""
    assert strategy.candidates
    listed = strategy.candidates(problem)
    expected = f"strategy {strategy.name}: expected candidates to list dicts of JSON values"
    try:
        configs = {_as_text(config): config for config in listed}
    except (TypeError, ValueError) as error:
        raise InputError(f"{expected}, but {error}") from error
    if not configs:
        raise InputError(f"{expected}, but it has none for {problem.label}; refuse that shape")
    return configs


def plan_of(strategy: Strategy, problem: Problem) -> Plan:
    """A strategy that lists candidates is given the tuned one, or else the first."""
    if strategy.candidates is None:
        return strategy.plan(problem)
    configs = listed_configs(strategy, problem)
    tuned = problem.settings.tuned.get(config_key(strategy.name, problem))
    text = next(iter(configs)) if tuned is None else _as_text(tuned)
    if text not in configs:
        message = f"strategy {strategy.name} does not list its tuned {text} for {problem.label}"
        warnings.warn(f"{message}, so it takes its first candidate; tune again", stacklevel=1)
    return strategy.plan(problem, configs[text if text in configs else next(iter(configs))])
