"""`report` and `compare`."""

import json
import re
import shutil

import pytest
import torch

from mxfp4_mm.bundling.verification import Verdict
from mxfp4_mm.cli.report import Report
from mxfp4_mm.cli.report_page import report_page
from mxfp4_mm.harness.entrants import Entrant
from mxfp4_mm.shapes import BENCHMARK_SHAPES
from tests.conftest import ROOT
from tests.harness.pretend import pretend_times, tunable_source
from tests.helpers import plugin_source

SMALL = "--shape", "4x32x256", "--shape", "5x32x256", "--runs", 2
cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="would tune a GPU for minutes")


@pytest.fixture
def quick(in_process, monkeypatch):
    monkeypatch.setattr("mxfp4_mm.cli.bundle.verify", lambda *_: Verdict([], [], None))


@pytest.mark.slow
@cpu_only
def test_one_command_writes_everything_and_survives_a_crash(cli, plugin, tmp_path):
    plugin("mine.py", plugin_source("crashes", "len(a) == 4 and os.abort()"))
    code, out, _ = cli("report", "-o", tmp_path / "r", "--minutes", 5, *SMALL, "--json")
    state = json.loads(out)
    assert code == 1 and state == json.loads((tmp_path / "r" / "report.json").read_text())
    assert state["finished"] and state["failures"] == [] and state["versions"]["torch"]
    assert [r["m"] for r in state["checks"] if r["verdict"] == "fail"] == [4]
    assert all(row["winner"] for row in state["tuning"]) and len(state["tuning"]) == 2
    assert set(state["geometric_means"]) == {"auto", "default", "asm", "csv"}
    assert state["bundle"]["raced_shapes"] == 2 and len(state["bundle"]["ran"]) == 2
    assert "custom_kernel" in (tmp_path / "r" / "submission.py").read_text()
    page = (tmp_path / "r" / "report.md").read_text()
    assert "crashes FAILED on 4x32x256: it crashed" in page and "MI355X" not in page
    assert cli("compare", *[tmp_path / "r" / "report.json"] * 2)[0] == 0


@cpu_only
def test_it_resumes_where_it_was_interrupted(cli, quick, tmp_path, monkeypatch):
    done, real = [], Entrant.check

    def check(self, problem):
        if len(done) == 3 and not (tmp_path / "go on").exists():
            raise KeyboardInterrupt
        done.append((self.name, problem.shape))
        return real(self, problem)

    monkeypatch.setattr(Entrant, "check", check)
    assert cli("report", "-o", tmp_path, *SMALL)[0] == 130
    assert "has not finished" in (tmp_path / "report.md").read_text()
    (tmp_path / "go on").touch()
    assert cli("report", "-o", tmp_path, *SMALL)[0] == cli("report", "-o", tmp_path, *SMALL)[0] == 0
    # For each shape, six are checked, three are raced, and four are benchmarked.
    assert len(done) == 2 * (6 + 3 + 4)


@cpu_only
def test_with_no_time_it_does_not_tune_and_a_failed_step_is_listed(
    cli, quick, tmp_path, monkeypatch
):
    monkeypatch.setattr(Report, "_tune_problem", lambda *_: pytest.fail("it tuned"))
    (tmp_path / "submission.py").write_text("# my own")
    code, out, _ = cli("report", "-o", tmp_path, "--minutes", 0, *SMALL)
    assert code == 1 and "geomean" in out and "Time ran out" in out and "is not a bundle" in out
    assert (tmp_path / "submission.py").read_text() == "# my own"

    state = json.loads((tmp_path / "report.json").read_text())
    (tmp_path / "report.json").write_text(json.dumps(state | {"device": "another"}))
    assert "was made with device another" in cli("report", "-o", tmp_path, *SMALL)[2]
    for versions in (state["versions"] | {"torch": "1.0"}, None):
        (tmp_path / "report.json").write_text(json.dumps(state | {"versions": versions}))
        assert "was made with versions" in cli("report", "-o", tmp_path, *SMALL)[2]
    (tmp_path / "report.json").write_text(json.dumps(state | {"checks": [1]}))
    assert "is damaged" in cli("report", "-o", tmp_path, *SMALL)[2]


@cpu_only
def test_a_short_report_tunes_and_says_what_it_left_out(cli, quick, plugin, tmp_path, monkeypatch):
    """The checks alone overrun the minute, and each timing takes a second."""
    now, real = [0.0], Report.check
    plugin("mine.py", tunable_source("[{'size': size} for size in range(9, 0, -1)]", "m > 4"))

    def check(self, problems):
        now[0] += 100
        real(self, problems)

    def time_of(value):
        now[0] += 0.5
        return 1.0 if "7" in str(value) else 5.0

    monkeypatch.setattr(Report, "check", check)
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    pretend_times(monkeypatch, time_of)
    (tmp_path / "gpu.py").write_text("import aiter")
    code, out, _ = cli("report", "-o", tmp_path, "--minutes", 1, *SMALL, tmp_path / "gpu.py")
    state = json.loads((tmp_path / "report.json").read_text())
    assert code == 0 and state["tuning"][0]["plugins"]["mine"]["best"] == {"size": 7}
    assert state["left_out"][0].startswith("4x32x256: 6 of 9 candidates of mine")
    assert state["geometric_means"]["mine"].items() >= {"shapes": 1, "of_shapes": 2}.items()
    assert state["geometric_means"]["mine"]["auto_us"] == pytest.approx(5)
    for words in ("geomean of 1/2", "6 of 9 candidates", "gpu.py skipped: it needs AMD's aiter"):
        assert words in out


def saved_run(*means, std=0.0, name="auto", **about):
    rows = [
        shape._asdict()
        | {
            "requested": name,
            "strategy": "fused",
            "backend": "triton",
            "device": "x",
            "reason": None,
        }
        | {"verdict": "pass", "mean_us": mean, "std_us": std, "gb_per_s": 1}
        for shape, mean in zip(BENCHMARK_SHAPES, means, strict=False)
    ]
    return {"device": "x", "versions": {"torch": "1"}, "runs": 101, "results": rows} | about


def test_on_an_mi355x_the_page_sets_the_result_beside_the_public_scores():
    state = saved_run(*[100] * 6, arch="gfx950", date="", finished=True, checks=[], tuning=[])
    state |= {"geometric_means": {"auto": {"mean_us": 100}}, "failures": ["a | b\n<i>@you"]}
    page = report_page(state)
    assert "| 7.59 | quoted |" in page and "| 100.00 | measured |" in page
    assert r"- a \| b \<i\>\@you" in page
    assert "it has no score" in report_page(state | {"results": state["results"][:2]})


@pytest.fixture
def compare(cli, tmp_path):
    def run(a, b, *options):
        for name, content in (("a.json", a), ("b.json", b)):
            (tmp_path / name).write_text(
                content if isinstance(content, str) else json.dumps(content)
            )
        return cli("compare", tmp_path / "a.json", tmp_path / "b.json", *options)

    return run


def test_changes_and_noise(compare):
    a, b = saved_run(10, 10, 10, 10, std=1), saved_run(5, 10.3, 20, std=1)
    found = json.loads(compare(a, b, "--json")[1])
    assert [round(row["change"], 2) for row in found["results"]] == [-0.5, 0.03, 1]
    assert [row["within_noise"] for row in found["results"]] == [False, True, False]
    (mean,) = found["geometric_means"]
    assert mean["change"] == pytest.approx(0.0099, abs=1e-4) and mean["within_noise"]
    assert found["warnings"] == [] and "32x2880x512" in found["not_compared"][0]
    text = compare(saved_run(10, 10), saved_run(10.3, 5, name="mine.py"))[1]
    assert re.search(r"auto -> mine.py .* \+3.0% .* slower", text) and "faster" in text


def test_other_devices_and_versions_draw_a_warning(compare):
    text = compare(saved_run(1), saved_run(1, device="y", versions={"torch": "2"}))[1]
    assert "differ in device: x in A, and y in B" in text and "differ in torch" in text


def test_a_run_saved_by_the_first_release(cli, tmp_path):
    shutil.copy(ROOT / "tests" / "released" / "bench.json", tmp_path / "old.json")
    (tmp_path / "new.json").write_text(cli("bench", *SMALL, "--json")[1])
    assert {"versions", "settings", "date"} <= json.loads(
        (tmp_path / "new.json").read_text()
    ).keys()
    assert "geomean" in cli("compare", tmp_path / "old.json", tmp_path / "new.json")[1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not JSON"),
        ([], "expected the output of `bench --json`"),
        ({"results": [3]}, "result 1: expected a number as m"),
        (saved_run("fast"), "expected a number as mean_us"),
        (saved_run(0), "expected a number as mean_us"),
        (saved_run(), "have timed no strategy on the same shape"),
    ],
)
def test_a_damaged_run_is_named(compare, content, message):
    code, _, err = compare(saved_run(1), content)
    assert code == 2 and message in err
