import json
import os
import runpy
import time
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from mxfp4_mm import InputError, gemm
from mxfp4_mm.backends.cuda.direct import DirectConfig
from mxfp4_mm.backends.triton.config import FusedConfig
from mxfp4_mm.bundling.bundle import make_bundle
from mxfp4_mm.harness.search import Candidate, Journal, Search
from mxfp4_mm.harness.worker import Worker
from mxfp4_mm.problem import Problem
from mxfp4_mm.runtime.dispatch import plan_for
from mxfp4_mm.runtime.machine import default_device
from mxfp4_mm.runtime.tuning_table import Tuned, TuningTable
from mxfp4_mm.runtime.variables import current_settings, tuning_table_path
from mxfp4_mm.shapes import Shape
from mxfp4_mm.target import target_of
from tests.helpers import operands, plugin_source

SHAPE = Shape(4, 32, 256)
TUNE = "tune", "--shape", SHAPE, "--limit", 3, "--runs", 2, "--json"
cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="counts the strategies of a CPU")
SEEN = []


def problem(m=SHAPE.m):
    return Problem(SHAPE._replace(m=m), target_of(default_device()), current_settings())


def timed(value, shape, runs, seconds):
    SEEN.append((value, runs))
    if value == "stop":
        raise KeyboardInterrupt
    return {"median_us": value} if value != "wrong" else {"verdict": "fail", "reason": "no"}


def compiled(folder, shape):
    """It gives up unless another compilation is under way at the same time."""
    open(os.path.join(folder, str(os.getpid())), "w").close()
    while len(os.listdir(folder)) < 2:
        time.sleep(0.05)
    raise ValueError("the compiler objects")


def test_the_search_takes_the_fastest_right_candidate_and_resumes(in_process, tmp_path):
    def search(*values):
        SEEN.clear()
        candidates = [Candidate(str(value), value, timed) for value in values]
        return Search(Journal(tmp_path / "j"), 5, 60).best(problem(), candidates, 8.0)

    with pytest.raises(KeyboardInterrupt):
        search(9.0, "wrong", 3.0, "stop")
    outcome = search(9.0, "wrong", 3.0, 7.0, 8.0, 4.0, 5.0)
    assert (outcome.best, outcome.tried, outcome.rejected) == (3.0, 7, ["wrong: fail: no"])
    assert [value for value, runs in SEEN if runs == 5] == [7.0, 8.0, 4.0, 5.0]
    assert [value for value, runs in SEEN if runs == 15] == [9.0, 3.0, 8.0, 4.0, 5.0]


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_candidates_compile_in_parallel_and_a_failure_is_recorded(tmp_path):
    (folder := tmp_path / "pids").mkdir()
    candidates = [Candidate(label, str(folder), timed, compiled) for label in "ab"]
    with closing(Search(Journal(tmp_path / "j"), 2, 60)) as search:
        outcome = search.best(problem(), candidates, None)
    assert [line[:53] for line in outcome.rejected] == [
        f"{label}: it does not compile: ValueError: the compiler obje" for label in "ab"
    ]


def test_the_race_records_what_breaks_and_skips_it_on_resuming(cli, plugin, tmp_path):
    log = f"open({str(tmp_path / 'log')!r}, 'a').write('x'); "
    plugin("crashes.py", plugin_source("crashes", log + "os.abort()"))
    plugin("hangs.py", plugin_source("hangs", log + "time.sleep(600)"))
    plugin("wrong.py", plugin_source("wrong", "return a.new_zeros(4, 32)"))
    timeout = "--timeout", 30 if torch.cuda.is_available() else 3
    code, out, err = cli(*TUNE, *timeout)
    (row,) = json.loads(out)
    assert code == 0 and row["winner"] == min(row["strategies_us"], key=row["strategies_us"].get)
    assert len(row["left_out"]) == 3 and all(word in err for word in ("SIGABRT", "hung", "wrong"))
    assert json.loads(cli(*TUNE)[1])[0]["status"] == "kept"
    plugin("new.py", plugin_source("new"))
    assert "new" in json.loads(cli(*TUNE, *timeout)[1])[0]["strategies_us"]
    assert (tmp_path / "log").read_text() == "xx"


@cpu_only
def test_auto_and_its_bundle_take_the_winner(cli, plugin, in_process, tmp_path, monkeypatch):
    def race_job(name, *_):
        return {"median_us": 1.0 if name == "mine" else 2.0}

    plugin("mine.py", plugin_source("mine"))
    monkeypatch.setattr("mxfp4_mm.harness.tuner.race_job", race_job)
    assert json.loads(cli(*TUNE)[1])[0]["winner"] == "mine"
    (tmp_path / "b.py").write_text(make_bundle(current_settings()).text)
    bundle = runpy.run_path(str(tmp_path / "b.py"))
    bundled = [
        bundle["plan_for"]("auto", (m, 32, 256), default_device(), bundle["SETTINGS"])
        for m in (4, 5)
    ]
    for plans in ([plan_for(problem(m), "auto") for m in (4, 5)], bundled):
        assert [plan.strategy for plan in plans] == ["mine", "default"]
    named = replace(current_settings(), backend="torch")  # the race was run under no named backend
    assert plan_for(problem()._replace(settings=named), "auto").strategy == "default"

    monkeypatch.delenv("MXFP4_PLUGINS")
    with pytest.warns(UserWarning, match="auto cannot take mine, .* it is not loaded"):
        gemm(*operands(*SHAPE))
    with pytest.raises(InputError, match="its measured winner mine is not loaded"):
        make_bundle(current_settings())


def test_an_unwritable_table_is_found_before_any_search(cli, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MXFP4_TUNING_TABLE", str(tmp_path / "file" / "tuning.json"))
    monkeypatch.setattr(Worker, "run", lambda *_: pytest.fail("it searched"))
    code, _, err = cli(*TUNE)
    assert code == 2 and "cannot write" in err


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("triton", marks=pytest.mark.gpu),
        pytest.param("hopper", marks=pytest.mark.hopper),
    ],
)
def test_fused_runs_what_the_tuner_saved(cli, monkeypatch, backend):
    monkeypatch.setenv("MXFP4_BACKEND", backend)
    code, out, _ = cli(*TUNE)
    assert code == 0 and (json.loads(out)[0]["tried"], json.loads(out)[0]["rejected"]) == (3, 0)
    table = TuningTable(tuning_table_path())
    (key,) = table.configs
    odd = FusedConfig(32, 32, 256) if backend == "triton" else DirectConfig(24, 48, 4)
    table.save_config(key, Tuned(odd, 1.0))
    plan = plan_for(problem(), "fused")
    assert plan.kernel == ("32x32x256" if backend == "triton" else "direct 24x48")
