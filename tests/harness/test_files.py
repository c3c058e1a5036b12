"""`check FILE` and `bench FILE`."""

import json
import re

import pytest
import torch

from mxfp4_mm.bundling.server_rules import HEADER
from mxfp4_mm.harness.oracle import exact_activations, exact_gemm, exact_product
from mxfp4_mm.harness.trials import Trial
from mxfp4_mm.problem import Problem, Settings
from mxfp4_mm.shapes import Shape
from mxfp4_mm.target import target_of

SHAPES = "--shape", "4x64x256", "--shape", "5x64x256"
TOP = "\n".join(HEADER) + "\nimport os, sys, time, utils\nfrom task import input_t\n"
TOP += "from reference import ref_kernel\n"


def write(folder, name, body="pass", top=""):
    text = (
        f"{TOP}{top}\ndef custom_kernel(data: input_t):\n    {body}\n    return ref_kernel(data)\n"
    )
    (folder / name).write_text(text)
    return folder / name


def right(data):
    return exact_gemm(data[0], data[3], data[4])


def by_address(kept):
    return lambda data: kept.setdefault(data[0].data_ptr(), right(data)).clone()


def old_weights(kept):
    def kernel(data):
        weight = [tensor.view(torch.uint8).clone() for tensor in data[3:]]
        return exact_gemm(data[0], *kept.setdefault(0, weight))

    return kernel


def one_buffer(kept):
    return lambda data: kept.setdefault(0, right(data)).copy_(right(data))


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (lambda d: exact_product(exact_activations(d[0], True), *d[3:]), "ties are rounded away"),
        (lambda d: exact_product(d[0].double(), *d[3:]), "A is not quantized"),
        (lambda d: d[0] @ d[1].T, "neither A nor B"),
        (by_address({}), "the result is stale"),
        (old_weights({}), "something stale"),
        (one_buffer({}), "overwritten by the next call"),
        (lambda d: (right(d), d[0].zero_())[0], "modified its input A"),
        (lambda d: (right(d), d[4].view(torch.uint8).zero_())[0], "modified its input B_scale_sh"),
        (lambda d: right(d).float(), "expected dtype"),
        (lambda d: right(d) + 1, r"\d+ of 256 elements are wrong"),
    ],
)
def test_a_common_mistake_is_named(kernel, cause):
    result = Trial(Problem(Shape(4, 64, 512), target_of(torch.device("cpu")), Settings())).check(
        kernel
    )
    assert not result.passed and re.search(cause, result.details[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("top", "body", "reason", "second"),
    [
        ("", "len(data[0]) == 4 and os.abort()", "crashed with signal SIGABRT", "pass"),
        ("", "len(data[0]) == 4 and os._exit(0)", "exited early, with status 0", "pass"),
        ("", "sys.exit(0)", "exited early, with status 0", "fail"),
        ("", "import aiter_that_is_absent", "needs aiter_that_is_absent.*bad.py line 8", "fail"),
        ("os._exit(0)", "", "on import, it exited early", "skipped"),
        ("def broken(:", "", "on import, SyntaxError", "skipped"),
        ("input()", "", "on import, EOFError", "skipped"),
    ],
)
def test_a_file_that_breaks_costs_only_its_own_rows(cli, tmp_path, top, body, reason, second):
    code, out, _ = cli("check", write(tmp_path, "bad.py", body or "pass", top), *SHAPES, "--json")
    rows = json.loads(out)
    assert code == 1 and [row["verdict"] for row in rows] == ["pass", "fail", "pass", second]
    assert re.search(reason, rows[1]["reason"])


def test_files_and_strategies_share_a_table_and_a_hang_is_one_row(cli, tmp_path):
    good = write(tmp_path, "good.py", "print('noise'), os.write(1, b'more')")
    hangs = write(tmp_path, "hangs.py", "time.sleep(600)")
    code, out, err = cli("bench", good, hangs, *SHAPES, "--runs", 2, "--timeout", 5, "--json")
    report = json.loads(out)
    verdicts = [row["verdict"] for row in report["results"]]
    assert code == 1 and verdicts == ["pass", "pass", "fail", "pass", "pass", "skipped"]
    assert "timed out after 5 seconds" in report["results"][2]["reason"]
    assert list(report["geometric_means"]) == ["auto", str(good)]
    assert f"Executing {good}" in err and "noise" in err


def test_every_timed_call_gets_new_inputs(cli, tmp_path):
    body = "seen.append(ref_kernel(data))\n    return seen[min(len(seen), 4) - 1]"
    path = write(tmp_path, "tires.py", body, top="seen = []")
    code, out, _ = cli("bench", path, *SHAPES[:2], "--runs", 3)
    assert code == 1 and "FAILED on 4x64x256: on later inputs" in out


def test_the_servers_rules_are_reported(cli, tmp_path):
    path = write(tmp_path, "s.py", top="# upstream")
    path.write_text(path.read_text().replace(HEADER[0], ""))
    code, out, _ = cli("check", path, *SHAPES[:2])
    assert code == 1 and "2 pass and 0 fail" in out
    assert 'breaks a rule of the server: line 6 contains "stream"' in out
    assert "before you upload it: its leading comments" in out


def test_a_trial_copies_no_fp4_tensor(monkeypatch):
    """torch 2.9, which aiter's images hold, has no such copy."""
    clone = torch.Tensor.clone

    def as_in_torch_2_9(tensor, **options):
        if tensor.dtype is torch.float4_e2m1fn_x2:
            raise NotImplementedError("copy_kernel")
        return clone(tensor, **options)

    monkeypatch.setattr(torch.Tensor, "clone", as_in_torch_2_9)
    assert (
        Trial(Problem(Shape(4, 32, 256), target_of(torch.device("cpu")), Settings()))
        .check(right)
        .passed
    )
