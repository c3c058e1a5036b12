import itertools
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
from mxfp4_mm.runtime.machine import default_device, target_under
from mxfp4_mm.runtime.tuning_table import Tuned, TuningTable
from mxfp4_mm.runtime.variables import current_settings, tuning_table_path
from mxfp4_mm.shapes import Shape
from tests.conftest import ROOT
from tests.harness.pretend import pretend_times, tunable_source
from tests.helpers import operands, plugin_source

SHAPE = Shape(4, 32, 256)
TUNE = "tune", "--shape", SHAPE, "--limit", 3, "--runs", 2, "--json"
cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="counts the strategies of a CPU")
SEEN = []


def problem(m=SHAPE.m):
    settings = current_settings()
    return Problem(SHAPE._replace(m=m), target_under(settings, default_device()), settings)


def built(value, problem):
    if value == "stop":
        raise KeyboardInterrupt
    return {"verdict": "fail", "reason": "no"} if value == "wrong" else {"verdict": "pass"}, None


def search(folder, *values, built_in=8.0):
    SEEN.clear()
    candidates = [Candidate(str(value), value, built) for value in values]
    return Search(Journal(folder / "j"), 5, 60).best(problem(), candidates, built_in)


def compiled(build, folder, shape):
    """It gives up unless another compilation is under way at the same time."""
    open(os.path.join(folder, str(os.getpid())), "w").close()
    while len(os.listdir(folder)) < 2:
        time.sleep(0.05)
    raise ValueError("the compiler objects")


def test_the_search_takes_the_fastest_right_candidate_and_resumes(
    in_process, tmp_path, monkeypatch
):
    pretend_times(monkeypatch, lambda value: SEEN.append(value) or value)
    with pytest.raises(KeyboardInterrupt):
        search(tmp_path, 9.0, "wrong", 3.0, "stop")
    outcome = search(tmp_path, 9.0, "wrong", 3.0, 7.0, 8.0, 4.0, 5.0)
    assert (outcome.best, outcome.tried, outcome.rejected) == (3.0, 7, ["wrong: fail: no"])
    first, final, duel = SEEN[:20], SEEN[20:80], SEEN[80:]
    assert [value for value, _ in itertools.groupby(first)] == [8.0, 7.0, 4.0, 5.0]
    assert (
        sorted(final) == sorted([3.0, 8.0, 4.0, 5.0] * 15)
        and sorted(duel) == [3.0] * 15 + [8.0] * 15
    )


@pytest.mark.parametrize(
    ("timings", "best"),
    [
        ([7.9] * 35, 8.0),  # under 2%
        ([3.0, 11.0] * 18, 8.0),  # faster by less than its scatter explains
        ([4.0] * 5 + [8.0] * 15, 8.0),  # only at first
        ([4.0] * 20 + [8.0] * 15, 8.0),  # only where it was picked as the fastest
        ([7.5] * 35, "other"),
    ],
)
def test_noise_is_no_winner(in_process, tmp_path, monkeypatch, timings, best):
    others = iter(timings)
    pretend_times(monkeypatch, lambda value: next(others) if value == "other" else value)
    outcome = search(tmp_path, "other", 8.0, 20.0)
    assert (outcome.best, outcome.tied) == (best, ["other"] if best == 8.0 else [])


@cpu_only
def test_a_tie_is_shown_and_replaces_an_earlier_winner(cli, in_process, monkeypatch):
    TuningTable(tuning_table_path()).save_winner(problem().race_key(), Tuned("csv", 1.0))
    pretend_times(monkeypatch, {"default": 100.0, "asm": 99.0, "csv": 101.0}.get)
    assert "default (tie with asm, csv)" in cli(*TUNE[:-1], "--again")[1]
    assert [*current_settings().winners.values()] == ["default"]


def test_a_plugins_candidates_are_tuned_and_bundled(cli, plugin, in_process, tmp_path, monkeypatch):
    def planned(plan_for, m):
        return json.loads(plan_for(m).kernel)

    odd = {"size": 2, "tiles": [1, None], "text": "'); import os #\n"}
    listed = [{"size": 5}, {"size": 0}, odd | {"tiles": (1, None)}, {"size": 1}]
    path = plugin("mine.py", tunable_source(repr(listed)))
    pretend_times(monkeypatch, lambda v: json.loads(v[1])["size"] if v[0] == "mine" else 9.0)
    found = json.loads(cli(*TUNE)[1])[0]["plugins"]["mine"]
    assert (found["tried"], found["rejected"], found["best"]) == (3, 1, odd)
    assert json.loads(cli(*TUNE)[1])[0]["status"] == "kept"
    stored = json.loads(tuning_table_path().read_text())["extras"]
    assert [entry["config"] for entry in stored["operations"]] == [odd]

    routes = "1-8:mine,auto"
    (tmp_path / "b.py").write_text(make_bundle(replace(current_settings(), strategy=routes)).text)
    bundle = runpy.run_path(str(tmp_path / "b.py"))
    for each in (
        lambda m: plan_for(problem(m), "mine"),
        lambda m: bundle["plan_for"](routes, (m, 32, 256), default_device(), bundle["SETTINGS"]),
    ):
        assert [planned(each, m) for m in (4, 5)] == [odd, {"size": 5}]

    path.rename(path := tmp_path / "edited.py").write_text(tunable_source("[{'size': 3}]"))
    monkeypatch.setenv("MXFP4_PLUGINS", str(path))
    with pytest.warns(UserWarning, match="does not list its tuned"):
        assert planned(lambda m: plan_for(problem(m), "mine"), 4) == {"size": 3}
    assert json.loads(cli(*TUNE)[1])[0]["plugins"]["mine"]["best"] == {"size": 3}


@pytest.mark.parametrize(
    "listed", ["[]", "None", "[3]", "{'size': 1}", "[{'size': {1}}]", "[{'size': float('nan')}]"]
)
def test_candidates_that_are_not_dicts_of_json_are_named(cli, plugin, in_process, listed):
    plugin("mine.py", tunable_source(listed))
    with pytest.raises(InputError, match="mine: expected candidates to list dicts of JSON values"):
        plan_for(problem(), "mine")


@cpu_only
def test_files_race_the_winner_but_are_not_saved(cli, in_process, tmp_path, monkeypatch):
    (quick := tmp_path / "quick.py").write_text("from reference import ref_kernel as custom_kernel")
    (lacking := tmp_path / "lacking.py").write_text("from aiter import gemm_a4w4")
    pretend_times(monkeypatch, lambda value: 1.0 if value == str(quick) else 2.0)
    code, out, _ = cli(*TUNE[:-1], quick, lacking)
    assert code == 0 and "quick.py is faster than default, with means of 1.00 and 2.00" in out
    assert "lacking.py skipped: it needs AMD's aiter" in out
    assert [*current_settings().winners.values()] == ["default"]


@pytest.mark.gpu
def test_the_example_is_tuned(cli, monkeypatch):
    monkeypatch.setenv("MXFP4_PLUGINS", str(ROOT / "examples" / "narrow.py"))
    code, out, _ = cli("tune", "--shape", shape := Shape(16, 2112, 7168), "--limit", 6, "--json")
    found = json.loads(out)[0]["plugins"]["narrow"]
    assert (code, found["tried"], found["rejected"]) == (0, 6, 0)
    kernel = plan_for(problem()._replace(shape=shape), "narrow").kernel
    assert kernel == "16x{columns}x{block}".format(**found["best"])


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_candidates_compile_in_parallel_and_a_failure_is_recorded(tmp_path):
    (folder := tmp_path / "pids").mkdir()
    candidates = [Candidate(label, str(folder), built, compiled) for label in "ab"]
    with closing(Search(Journal(tmp_path / "j"), 2, 60)) as search:
        outcome = search.best(problem(), candidates, None)
    said = "it does not compile or start: ValueError: the compiler objects"
    assert [line.partition(", at")[0] for line in outcome.rejected] == [f"a: {said}", f"b: {said}"]


def test_the_race_records_what_breaks_and_skips_it_on_resuming(cli, plugin, tmp_path):
    log = f"open({str(tmp_path / 'log')!r}, 'a').write('x'); "
    plugin("crashes.py", plugin_source("crashes", log + "os.abort()"))
    plugin("hangs.py", plugin_source("hangs", log + "time.sleep(600)"))
    plugin("wrong.py", plugin_source("wrong", "return a.new_zeros(4, 32)"))
    timeout = "--timeout", 30 if torch.cuda.is_available() else 3
    code, out, err = cli(*TUNE, *timeout)
    (row,) = json.loads(out)
    assert code == 0 and row["winner"] in row["strategies_us"]
    assert len(row["left_out"]) == 3 and all(word in err for word in ("SIGABRT", "hung", "wrong"))
    assert json.loads(cli(*TUNE)[1])[0]["status"] == "kept"
    plugin("new.py", plugin_source("new"))
    assert "new" in json.loads(cli(*TUNE, *timeout)[1])[0]["strategies_us"]
    assert (tmp_path / "log").read_text() == "xx"


@cpu_only
def test_auto_and_its_bundle_take_the_winner(cli, plugin, in_process, tmp_path, monkeypatch):
    plugin("mine.py", plugin_source("mine"))
    pretend_times(monkeypatch, lambda name: 1.0 if name == "mine" else 2.0)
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
