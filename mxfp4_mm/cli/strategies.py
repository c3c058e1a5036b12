"""`mxfp4-mm strategies`."""

from mxfp4_mm.backends.choice import two_stage_backend
from mxfp4_mm.backends.kernels import fused_backend
from mxfp4_mm.cli.common import JsonOption, ShapesOption, parse_shapes, print_json, print_table
from mxfp4_mm.cli.runs import Report, shape_label
from mxfp4_mm.problem import Problem
from mxfp4_mm.runtime.machine import default_device
from mxfp4_mm.runtime.variables import current_settings
from mxfp4_mm.shapes import TASK_SHAPES
from mxfp4_mm.strategies.auto import auto_choice
from mxfp4_mm.strategies.fused import FUSED
from mxfp4_mm.strategies.registry import STRATEGIES
from mxfp4_mm.target import target_of


def _auto_report(problem: Problem) -> Report:
    choice = auto_choice(problem)
    backend = (fused_backend if choice is FUSED else two_stage_backend)(problem)
    return {**problem.shape._asdict(), "strategy": choice.name, "backend": backend}


def strategies(shapes: ShapesOption = None, as_json: JsonOption = False) -> None:
    """Show what can run here, why the rest cannot, and what auto picks."""
    settings, target = current_settings(), target_of(default_device())
    problems = [Problem(shape, target, settings) for shape in parse_shapes(shapes, TASK_SHAPES)]
    known = []
    for name, strategy in STRATEGIES.items():
        reason = next(filter(None, map(strategy.refusal, problems)), None)
        known.append(
            {"name": name, "summary": strategy.summary, "available": not reason, "reason": reason}
        )
    picks = [_auto_report(problem) for problem in problems]
    if as_json:
        about = {"device": target.name, "selected": settings.strategy}
        print_json(about | {"strategies": known, "auto": picks})
        return
    print_table(
        ("strategy", "does", "runs here"),
        [
            (s["name"], s["summary"], "yes" if s["available"] else f"no: {s['reason']}")
            for s in known
        ],
    )
    print_table(
        ("M x N x K", "auto picks", "backend"),
        [(shape_label(pick), pick["strategy"], pick["backend"]) for pick in picks],
        f"Device: {target.name}. Selected by MXFP4_STRATEGY: {settings.strategy}.",
    )
