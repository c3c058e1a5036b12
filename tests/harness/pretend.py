"""Times and plug-ins for tests of the tuner."""

from mxfp4_mm.harness import entrants


def pretend_times(monkeypatch, time_of):
    """Each timing of a name or a configuration takes `time_of` it. The jobs must run in process."""

    def time_job(build, value, problem, runs, seconds):
        return [float(time_of(value)) for _ in range(runs)]

    monkeypatch.setattr(entrants, "time_job", time_job)


def tunable_source(candidates, refuses="False"):
    """A strategy that names its kernel by its configuration, and is wrong if its size is 0."""
    return f"""
import json
from mxfp4_mm import Plan, Strategy
from mxfp4_mm.backends.torch.backend import torch_gemm

def refusal(problem):
    m = problem.shape.m
    return "not this M" if {refuses} else None

def plan(problem, config):
    run = lambda *operands: torch_gemm(*operands) * bool(config["size"])
    return Plan("mine", "torch", json.dumps(config), run)

MINE = Strategy("mine", "", refusal, plan, candidates=lambda problem: {candidates})
"""
