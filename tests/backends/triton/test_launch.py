"""Compiling in threads."""

import ast
import time

import pytest

pytest.importorskip("triton")

from mxfp4_mm.backends.triton.launch import compile_all


class Garbage:
    """When it is collected in the middle of a parse, it lets another thread run."""

    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(0.001)


def test_jobs_may_parse_source_as_triton_does():
    trees = []

    def parse(depth):
        if depth:
            return parse(depth - 1)
        Garbage()
        trees.append(len(ast.parse("y = f(x + 1)\n" * 200).body))

    compile_all(parse, [(job % 7,) for job in range(50)])
    assert trees == [200] * 50


def test_a_failed_job_raises():
    with pytest.raises(ZeroDivisionError):
        compile_all(divmod, [(1, 1), (1, 0), (1, 1)])
