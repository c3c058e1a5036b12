"""A competitor's own Triton kernel, on a machine that lacks the MI355X."""

import json
import re

import pytest
import torch

from mxfp4_mm.bundling.server_rules import HEADER
from mxfp4_mm.harness.jobs import file_kernel
from mxfp4_mm.harness.without_gpu import gpu_needed
from mxfp4_mm.harness.worker import JobError, Worker
from mxfp4_mm.problem import Problem, Settings
from mxfp4_mm.shapes import Shape
from mxfp4_mm.target import Target
from tests.conftest import ROOT
from tests.helpers import plugin_source

pytest.importorskip("triton")
cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would run the kernels")

SMALL = "--shape", "4x64x256"
EXAMPLE = (ROOT / "examples" / "narrow.py").read_text()
# As entrants write them. It takes the right result through a kernel that copies it.
FILE = """
import torch, triton, triton.language as tl
from mxfp4_mm.harness.oracle import exact_gemm
{top}
ONE = torch.ones(1, device="cuda")
UNITS = torch.cuda.get_device_properties(0).multi_processor_count

CONFIGS = [triton.Config({{"SIZE": size}}, num_warps=size // 64) for size in (64, 128)]

@triton.autotune(CONFIGS, key=["n"], cache_results=True)
@triton.jit
def copy(x_ptr, out_ptr, n, SIZE: tl.constexpr):
    at = tl.program_id(1) * SIZE + tl.arange(0, SIZE)
    {line}
    tl.store(out_ptr + at, tl.load(x_ptr + at, at < n), at < n)

def custom_kernel(data):
    a, b, _, codes, scales = data
    assert a.is_cuda
    out = torch.empty(len(a), len(b), dtype=a.dtype, device="cuda")
    with torch.cuda.device(a.device):
        grid = lambda meta: (1, triton.cdiv(out.numel(), meta["SIZE"]))
        copy[grid](exact_gemm(a, codes, scales), out, out.numel())
    torch.cuda.synchronize()
    {then}
    return out
"""
ASSEMBLY = 'at = tl.inline_asm_elementwise("v_mov_b32 $0, $1", "=v,v", [at], tl.int32, True, 1)'


@pytest.fixture
def file(tmp_path):
    def write(top="", line="", then=""):
        text = "\n".join(HEADER) + FILE.format(top=top, line=line, then=then)
        (path := tmp_path / "theirs.py").write_text(text)
        return path

    return write


def theirs(out):
    return [row for row in json.loads(out) if row["requested"] not in ("auto", "fused")]


@cpu_only
@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("", "", "pass"),
        ("pairs // 16 * 256", "pairs // 16 * 128", "fail"),
        ("problem.target.capabilities.vendor is None", "False", "pass"),
    ],
    ids=["as it is", "wrong", "with no refusal of a CPU"],
)
def test_the_example_is_interpreted(cli, plugin, in_process, old, new, verdict):
    plugin("mine.py", EXAMPLE.replace(old, new))
    code, out, _ = cli("check", "--strategy", "narrow", *SMALL, "--shape", "17x64x256", "--json")
    small, large = json.loads(out)
    assert (code, small["verdict"], small["device"]) == (verdict == "fail", verdict, "interpreter")
    assert large["verdict"] == "skipped" and "M up to 16" in large["reason"]


@pytest.mark.slow
@cpu_only
def test_from_the_example_to_a_changed_kernel_in_a_bundle(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [cli("example", "-o", "mine.py")[0] for _ in range(2)] == [0, 2]
    (mine := tmp_path / "mine.py").write_text(mine.read_text().replace("(64, 32, 16)", "(128,)"))
    monkeypatch.setenv("MXFP4_PLUGINS", "mine.py")
    code, out, _ = cli("check", "--strategy", "narrow")
    assert code == 0 and re.search("4x2880x512 +narrow +triton +interpreter +0 +pass", out)
    assert "1 pass and 0 fail" in out and "name it alone with --shape" in out
    out = cli("inspect", "--strategy", "narrow", "--shape", "4x2880x512")[1]
    assert re.search(r"fused .*\n.* narrow +16x128x256 .* 23 +92 ", out)
    code, out, _ = cli("bundle", "--strategy", "1-16:narrow,fused", "-o", "s.py", "--json")
    assert code == 0 and len(json.loads(out)["compiled"]) == 10
    (row,) = theirs(cli("check", "s.py", *SMALL, "--json")[1])
    assert (row["verdict"], row["device"]) == ("pass", "interpreter")


@pytest.mark.slow
def test_a_file_is_inspected_beside_ours(cli, file, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    path = file(top="from aiter import dtypes; assert dtypes.bf16 is torch.bfloat16").name
    code, out, _ = cli("inspect", path, *SMALL, "--json", "--emit", "emitted")
    ours, row = json.loads(out)
    assert (code, ours["requested"], row["launches"], row["waves"]) == (0, "fused", 1, 4)
    assert [each["workgroups"] for each in row["autotuned"]] == [4, 2]
    assert not [*tmp_path.rglob("*.autotune.json")]  # which a real run would believe
    (launch,) = json.loads((tmp_path / "emitted" / path / "4x64x256.json").read_text())["launches"]
    assert launch["grid"] == [1, 4, 1] and launch["arguments"][1]["buffer"] == "out"


@pytest.mark.slow
def test_a_launch_inside_a_torch_operator_is_followed(cli):
    ours, row = json.loads(cli("inspect", ROOT / "submission.py", *SMALL, "--json")[1])
    assert row["kernels"] == ours["kernels"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parts", "code", "launches", "reason"),
    [
        ({"top": "import aiter", "then": "aiter.gemm_a4w4(a)"}, 0, 1, "uses aiter.gemm_a4w4, and"),
        ({"top": "from aiter.ops import op", "line": "op(at)"}, 2, None, "uses aiter.ops.op, and"),
        ({"top": "torch.cuda.CUDAGraph()"}, 2, None, "torch.cuda cannot be followed"),
        ({"line": "at += missing"}, 1, None, "missing is not defined.*`at \\+= missing`"),
        ({"then": "1 / 0"}, 1, None, "ZeroDivisionError"),
    ],
)
def test_what_stops_an_inspection_is_named(cli, file, parts, code, launches, reason):
    status, out, _ = cli("inspect", file(**parts), *SMALL, "--json")
    (row,) = theirs(out)
    assert (status, row.get("launches")) == (code, launches) and re.search(reason, row["reason"])


@pytest.mark.slow
@cpu_only
@pytest.mark.parametrize(
    ("command", "parts", "code", "verdict", "reason"),
    [
        ("check", {"top": "import aiter"}, 0, "pass", None),
        ("check", {"line": "n -= 1"}, 1, "fail", "1 of 256 elements are wrong"),
        ("check", {"line": ASSEMBLY}, 2, "skipped", "compiles for gfx950, but .* `v_mov_b32"),
        ("check", {"line": "at += missing"}, 1, "fail", "does not compile for gfx950"),
        ("check", {"top": "import aiter", "then": "aiter.f()"}, 2, "skipped", "uses aiter.f"),
        ("bench", {}, 2, "skipped", "it needs a GPU"),
    ],
)
def test_a_file_that_needs_a_gpu(cli, file, command, parts, code, verdict, reason):
    status, out, _ = cli(command, file(**parts), *SMALL, "--json")
    row = (json.loads(out)["results"] if command == "bench" else json.loads(out))[1]
    assert (status, row["verdict"]) == (code, verdict)
    assert re.search(reason, row["reason"]) if reason else row["device"] == "interpreter"


@cpu_only
def test_an_error_that_only_real_data_causes_is_not_excused(cli, plugin, in_process):
    plugin("mine.py", plugin_source("mine", "1 / int(not a.any())"))
    code, out, _ = cli("bench", "--strategy", "mine", *SMALL)
    assert code == 1 and "mine FAILED on 4x64x256: ZeroDivisionError" in out


@pytest.mark.slow
@pytest.mark.parametrize("line", [ASSEMBLY, ""], ids=["AMD's assembly", "its own fault"])
def test_a_crash_on_another_gpu_is_excused_only_if_the_file_is_for_amd(file, line):
    problem = Problem(Shape(4, 64, 256), Target(torch.device("cuda"), "", "sm_90", 132), Settings())
    with Worker(hides_gpus=True) as worker:
        found = gpu_needed(
            worker, file_kernel, str(file(line=line)), problem, JobError("it ended", "crash")
        )
    said = "it needs an MI355X, and cannot run on this sm_90: it ended"
    assert (found and (found.kind, found.reason)) == (("absent", said) if line else None)


@pytest.mark.hopper
def test_amds_assembly_on_an_h100_is_skipped_with_the_compilers_words(cli, file):
    code, out, _ = cli("check", file(line=ASSEMBLY), *SMALL, "--json")
    (row,) = theirs(out)
    assert (code, row["verdict"]) == (2, "skipped")
    assert re.search("needs an MI355X.*constraint 'v'", row["reason"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (
            "    total = tl.zeros",
            "    if K == 7168:\n        gone\n    total = tl.zeros",
            "gone is not",
        ),
        ("out = a.new_empty((m, n))", "out = a.new_empty((m, gone))", "NameError: name 'gone'"),
    ],
    ids=["a kernel, on one shape", "its launch"],
)
def test_a_bundle_that_cannot_compile_is_not_written(cli, plugin, tmp_path, old, new, reason):
    plugin("mine.py", EXAMPLE.replace(old, new))
    arguments = "bundle", "--strategy", "1-16:narrow,fused", "-o", tmp_path / "s.py", "--no-run"
    code, _, err = cli(*arguments)
    assert code == 1 and reason in err and not (tmp_path / "s.py").exists()
    code, out, _ = cli(*arguments, "--no-compile")
    assert code == 0 and "were not compiled: --no-compile" in out
