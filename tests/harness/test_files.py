"""`check FILE` and `bench FILE`."""

import json
import os
import re

import pytest
import torch

from mxfp4_mm.bundling.server_rules import HEADER
from mxfp4_mm.format import quantize
from mxfp4_mm.harness.inputs import make_inputs, with_new_signs
from mxfp4_mm.harness.oracle import exact_activations, exact_gemm, exact_product
from mxfp4_mm.harness.trials import Trial
from mxfp4_mm.layouts import shuffle_weight
from mxfp4_mm.problem import Problem, Settings
from mxfp4_mm.shapes import Shape
from mxfp4_mm.target import target_of
from tests.helpers import plugin_source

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
        ("", "print('error: why', flush=True), os._exit(1)", "printed: error: why", "fail"),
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


def test_a_strategy_is_timed_as_a_file_is(cli, plugin, in_process, tmp_path):
    """They take turns, and no call of either gets operands that it has had before."""
    log = tmp_path / "log"
    sums = "a.float().sum().item(), b.view(torch.uint8).sum().item()"
    note = f"print(NAME, {sums}, file=open({str(log)!r}, 'a'))"
    plugin("mine.py", plugin_source("mine", note.replace("NAME", "'mine'")))
    body = "a, b = data[0], data[3]; " + note.replace("NAME", "'file'")
    file = write(tmp_path, "same.py", body, top="import torch")
    assert cli("bench", file, "--strategy", "mine", *SHAPES[:2], "--runs", 4)[0] == 0
    timed = log.read_text().splitlines()[4:]
    assert "".join(line[0] for line in timed) == "mmffffmmmmffffmm"
    assert len({line[4:] for line in timed}) == len(timed)


def test_new_signs_keep_all_five_inputs_and_the_result_in_step():
    old = make_inputs(5, 48, 256, 0, "cpu")
    new, result = with_new_signs(old, right(old), torch.Generator().manual_seed(0))
    assert torch.equal(result, right(new)) and not torch.equal(result, right(old))
    assert torch.equal(quantize(new[1])[0], new[2]) and torch.equal(shuffle_weight(new[2]), new[3])


def test_a_file_may_reuse_its_output_as_on_the_leaderboard(cli, in_process, tmp_path):
    body = "return kept.setdefault(0, ref_kernel(data)).copy_(ref_kernel(data))"
    code, out, _ = cli(
        "bench", write(tmp_path, "a.py", body, "kept = {}"), *SHAPES[:2], "--runs", 2
    )
    assert code == 0 and "overwritten by the next call, which the task allows" in out


@pytest.mark.gpu
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="needs the GPU to itself")
def test_one_kernel_takes_as_long_as_a_file_as_it_does_as_a_strategy(cli, tmp_path):
    body = "return mxfp4_mm.gemm(data[0], data[3], data[4], strategy='fused')"
    file = write(tmp_path, "same.py", body, top="import mxfp4_mm")
    means = json.loads(cli("bench", file, "--strategy", "fused", "--json")[1])["geometric_means"]
    assert means[str(file)]["mean_us"] == pytest.approx(means["fused"]["mean_us"], rel=0.01)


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
