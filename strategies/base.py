"""The parts of a strategy."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from mxfp4_mm.problem import TASK_OPERATION, Operation, Plan, Problem


@dataclass(frozen=True)
class Strategy:
    name: str
    summary: str
    refusal: Callable[[Problem], str | None]  # why it cannot run a problem, or None if it can
    plan: Callable[..., Plan]  # called only for problems that it can run
    operations: tuple[Operation, ...] = (TASK_OPERATION,)  # it is handed no others
    accepts: Callable[[Operation], bool] | None = None  # decides in the place of `operations`
    # Configurations for the tuner to try. With these, `plan` takes one as its second argument.
    candidates: Callable[[Problem], Iterable[dict[str, Any]]] | None = None

    def takes(self, operation: Operation) -> bool:
        return self.accepts(operation) if self.accepts else operation in self.operations
