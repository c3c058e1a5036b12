"""Running each new binary once against plain torch, before anything is given its results.

Our kernels are compiled on users' machines, and compilers have miscompiled them. A pass is
remembered by an empty file beside the cached binary.
"""

import contextlib
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from mxfp4_mm.backends.capture import apart_from_captures
from mxfp4_mm.backends.torch.experts import swiglu
from mxfp4_mm.backends.torch.family import torch_linear
from mxfp4_mm.errors import UnsupportedError
from mxfp4_mm.format import BLOCK
from mxfp4_mm.layouts import round_up, shuffle_scales, shuffle_weight
from mxfp4_mm.problem import Problem, Run
from mxfp4_mm.target import Target

Tensor = torch.Tensor
# x and the weight repeat after so many rows, which keeps the reference small at any size.
_X_ROWS, _WEIGHT_ROWS = 7, 96
_PASSED: set[Path] = set()
_CHECKING = threading.Lock()


class Binary(NamedTuple):
    name: str
    compiler: str
    path: Path  # in the cache


def require_right(binaries: Sequence[Binary], target: Target, trial: Callable[[], bool]) -> None:
    """Raise unless these have passed on this kind of GPU, or `trial` now shows them to be right.

    It runs in a thread of its own, where none of the caller's modes, streams or captures hold.
    """
    gpu = re.sub(r"\W+", "-", target.name)
    marks = {each.path.with_suffix(f".passed-on-{gpu}") for each in binaries} - _PASSED

    def run_apart() -> bool:
        with torch.cuda.device(target.device), apart_from_captures():
            return trial()

    if not all(mark.exists() for mark in marks):
        with _CHECKING, ThreadPoolExecutor(1) as pool:
            if not (marks <= _PASSED or pool.submit(run_apart).result()):
                names = " with ".join(dict.fromkeys(each.name for each in binaries))
                raise UnsupportedError(
                    f"{names}, as {binaries[0].compiler} compiles it, gives wrong results on the "
                    f"{target.name}, so it is not used. Another version of the compiler may be "
                    "right, and `mxfp4-mm tune` on this shape chooses among the kernels that are"
                )
            _PASSED.update(marks)
        for mark in marks:
            with contextlib.suppress(OSError):  # then the next process checks it again
                mark.touch()
    _PASSED.update(marks)


def agrees(result: Tensor, expected: Tensor) -> bool:
    """Within 2% of each value and of its column's size. That shows one lost block in 2,000."""
    result, expected = result.cpu().float(), expected.float()
    allowed = 0.02 * (expected.abs() + expected.square().mean(0).sqrt())
    return result.shape == expected.shape and bool(((result - expected).abs() <= allowed).all())


def _repeated(pattern: Tensor, rows: int, device: torch.device) -> Tensor:
    """`rows` rows on `device`. Plain copies do this, so no kernel of torch's has to be loaded."""
    whole = torch.empty(
        (round_up(rows, len(pattern)), *pattern.shape[1:]), dtype=pattern.dtype, device=device
    )
    whole[: (done := len(pattern))].copy_(pattern)
    while done < len(whole):
        whole[done : 2 * done].copy_(whole[: min(done, len(whole) - done)])
        done *= 2
    return whole[:rows]


def multiplies_rightly(problem: Problem, run: Run) -> bool:
    """Try `run` on operands of the problem's size. Of a stack, only two weights have rows."""
    (m, n, k), device, operation = problem.shape, problem.target.device, problem.operation
    random, dtype = torch.Generator().manual_seed(0), getattr(torch, operation.dtype)
    x, bias = (
        torch.randn(size, generator=random).to(dtype) for size in ((_X_ROWS, k), _WEIGHT_ROWS)
    )
    x *= 8 / k**0.5 if operation.epilogue else 1  # so that few results reach a gate's limit
    codes, scales = (
        torch.randint(*bounds, (_WEIGHT_ROWS, k // per), generator=random, dtype=torch.uint8)
        for bounds, per in (((0, 256), 2), ((120, 123), BLOCK))
    )
    weights, rows = min(operation.groups, 2), torch.arange(m)
    ends = torch.tensor([m // 3] * (weights - 1) + [m - 1] * (operation.groups - weights + 1))
    groups = torch.searchsorted(ends, rows, right=True) if operation.grouped else 0 * rows
    columns = torch.tensor(sorted({*range(n)[:512], *range(n)[-512:]}))
    own_bias = bias if operation.bias else None
    table = torch_linear(operation.activations, x, codes, scales, own_bias)
    rest = [_repeated(bias, weights * n, device) if operation.bias else None, None]
    if operation.gathers:
        rows = rows.flip(0)
        ends = torch.cat((ends, rows))
    rest += [ends.int().to(device) if operation.grouped else None]
    given = _repeated(x, m, device)

    # The second time, one row has scales that are large and far apart, which take other code.
    for is_second in (False, True):
        if is_second:
            scales[0], scales[0, 1:2] = 128, 100
            last = own_bias if own_bias is None else own_bias[:1]
            table[:, :1] = torch_linear(operation.activations, x, codes[:1], scales[:1], last)
        parts = [(codes, weights * n), (scales, weights * n)]
        if operation.layout == "shuffled":  # which keeps every 32 rows together
            parts = [
                (shuffle_weight(codes), n),
                (shuffle_scales(scales)[:_WEIGHT_ROWS], round_up(n, 256)),
            ]
        weight = [_repeated(*part, device) for part in parts]
        if operation.grouped:
            weight = [each.view(weights, n, -1) for each in weight]
        expected = table[rows[:, None] % _X_ROWS, (groups[:, None] * n + columns) % _WEIGHT_ROWS]
        expected[groups >= weights] = 0
        result = run(given, *weight, *rest).cpu()
        if operation.epilogue:  # whose trials have so few columns that all are there
            expected = swiglu(expected, *operation.epilogue)
        if not agrees(result[:, columns[: expected.shape[1]]], expected):
            return False
    return True
