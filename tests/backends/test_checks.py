"""A new binary is tried against plain torch before it is trusted."""

import contextlib
import shutil
import threading
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from mxfp4_mm import MXFP4Weight, Swiglu, UnsupportedError, gemm, linear
from mxfp4_mm.backends import checks
from mxfp4_mm.backends.checks import Binary, multiplies_rightly, require_right
from mxfp4_mm.backends.cuda import driver, nvrtc
from mxfp4_mm.harness.oracle import exact_gemm, exact_linear
from mxfp4_mm.problem import Operation, Problem, Settings, Shape, Target
from tests.helpers import assert_right, operands
from tests.test_linear import assert_close, case
from tests.test_linear import exact_linear as exact_dense

CPU = Target(torch.device("cpu"), "Some GPU", "cpu", 0)
OPERATIONS = [
    Operation(),
    Operation("fp8", True, 1, "standard", "float16"),
    Operation("bf16", True, 1, "standard", grouped=True),
    Operation("mxfp4", False, 5, "standard", grouped=True),
]


def exact(operation, x, codes, scales, bias, out, ends):
    if operation.layout == "shuffled":
        return exact_gemm(x, codes, scales)
    bias = None if bias is None else bias.view(codes.shape[:-1])
    return exact_linear(operation.activations, x, codes, scales, bias, out, ends)


def without_a_block(run, x, *others):
    return run(torch.cat((x[:, :-32], 0 * x[:, :32]), 1), *others)


FAULTS = {
    "a lost block of K": without_a_block,
    "a lost last column": lambda run, *given: run(*given).index_fill_(1, torch.tensor(-1), 0),
    "rows out of order": lambda run, *given: run(*given).roll(1, 0),
    "NaN": lambda run, *given: run(*given) * torch.nan,
    "large scales": lambda run, x, codes, scales, *rest: run(x, codes, scales % 128, *rest),
}


@pytest.mark.parametrize("operation", OPERATIONS, ids=str)
def test_the_trial_passes_a_right_kernel_and_fails_each_kind_of_wrong_one(operation):
    problem, run = (
        Problem(Shape(19, 1104, 1024), CPU, Settings(), operation),
        partial(exact, operation),
    )
    assert multiplies_rightly(problem, run)
    assert not [
        n for n, fault in FAULTS.items() if multiplies_rightly(problem, partial(fault, run))
    ]


@pytest.mark.parametrize("gate", [(1.702, 7.0, 1.0, True), (1.0, None, 0.0, False)], ids=str)
def test_the_trial_of_an_epilogue_sees_the_gate_and_the_gathering(gate):
    operation = Operation("bf16", True, 2, "standard", grouped=True, epilogue=gate)
    problem = Problem(Shape(19, 272, 1024), CPU, Settings(), operation)

    def run(swiglu, order, x, codes, scales, bias, out, ends):
        return swiglu(exact(operation, x[order(ends[2:])], codes, scales, bias, out, ends[:2]))

    assert multiplies_rightly(problem, partial(run, Swiglu(*gate), torch.clone))
    assert not multiplies_rightly(problem, partial(run, Swiglu(*gate), lambda it: it.sort()[0]))
    assert not multiplies_rightly(
        problem, partial(run, Swiglu(*gate[:3], not gate[3]), torch.clone)
    )


def test_the_trial_of_a_matrixs_epilogue_sees_the_gate():
    operation = Operation("bf16", True, layout="standard", epilogue=Swiglu().epilogue)
    problem = Problem(Shape(19, 272, 1024), CPU, Settings(), operation)
    for gate, is_right in ((Swiglu(), True), (Swiglu(interleaved=True), False)):
        run = partial(lambda gate, *operands: gate(exact(operation, *operands)), gate)
        assert multiplies_rightly(problem, run) == is_right


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(checks, "apart_from_captures", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)


def test_a_pass_is_remembered_for_its_binary_and_gpu_and_a_failure_is_not(no_gpu, tmp_path):
    def trials_of(name, target=CPU, verdict=True):
        trials = []
        checks._PASSED.clear()  # as in a new process
        require_right(
            [Binary("k", "cc 1.0", tmp_path / name)], target, lambda: trials.append(1) or verdict
        )
        return len(trials)

    for _ in range(2):
        with pytest.raises(
            UnsupportedError, match=r"k, as cc 1\.0 compiles it, .* on the Some GPU"
        ):
            trials_of("a.bin", verdict=False)
    other = Target(CPU.device, "Other GPU", "cpu", 0)
    assert [
        trials_of("a.bin"),
        trials_of("a.bin"),
        trials_of("b.bin"),
        trials_of("a.bin", other),
    ] == [1, 0, 1, 1]
    assert trials_of("no folder/a.bin") == trials_of("no folder/a.bin") == 1


def test_it_leaves_the_callers_random_state_and_modes_alone(no_gpu, tmp_path):
    problem = Problem(Shape(4, 16, 64), CPU, Settings())
    trial = partial(multiplies_rightly, problem, partial(exact, problem.operation))
    state = torch.get_rng_state()
    with FlopCounterMode(display=False) as counter, torch.device("meta"):
        require_right([Binary("k", "cc", tmp_path / "a.bin")], CPU, trial)
    assert counter.get_total_flops() == 0 and torch.equal(torch.get_rng_state(), state)


@pytest.fixture
def new_process(monkeypatch, tmp_path):
    """Nothing has been compiled or checked."""
    monkeypatch.setenv("MXFP4_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setattr(driver, "_FUNCTIONS", {})
    monkeypatch.setattr(checks, "_PASSED", set())


@pytest.mark.hopper
def test_it_catches_the_miscompiled_loop_when_that_is_put_back(new_process, monkeypatch, tmp_path):
    sources = shutil.copytree(nvrtc.SOURCE_FOLDER, tmp_path / "sources")
    text = (sources / "pipelined.cu").read_text()
    (sources / "pipelined.cu").write_text(text.replace("REFILL || MAX_STEPS % TEAMS ?", "REFILL ?"))
    monkeypatch.setattr(nvrtc, "SOURCE_FOLDER", sources)
    monkeypatch.setenv("MXFP4_TUNING_TABLE", "tests/released/0.2.0/tuning.json")  # which names it
    with pytest.raises(
        UnsupportedError, match=r"pipelined 32x64 split 2 at K = 768, as NVRTC \d+.*NVIDIA"
    ):
        gemm(*operands(32, 3072, 768))


@pytest.mark.gpu
def test_it_catches_a_wrong_triton_kernel(new_process, monkeypatch):
    from mxfp4_mm.backends.triton import experts, launch, tiling

    def with_wrong_value(name, change):
        return lambda *given, **named: launch.launch(*change(given), **named | name)

    monkeypatch.setenv("MXFP4_BACKEND", "triton")
    monkeypatch.setattr(tiling, "launch", with_wrong_value({"QUANTIZE": True}, tuple))
    x, w, _ = case(3, 41, 160)
    with pytest.raises(UnsupportedError, match=r"mxfp4_linear_kernel, as Triton 3\."):
        linear(x.cuda(), MXFP4Weight.from_float(w).to("cuda"))
    monkeypatch.setattr(experts, "launch", with_wrong_value({}, lambda g: (*g[:4], 9.0, *g[5:])))
    with pytest.raises(UnsupportedError, match="swiglu_kernel"):
        Swiglu(1.25)(x.cuda())


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", pytest.param("hopper", marks=pytest.mark.hopper)])
def test_a_first_call_inside_a_capture_is_checked_beside_it(
    new_process, monkeypatch, backend, tmp_path
):
    monkeypatch.setenv("MXFP4_BACKEND", backend)
    x, w, _ = case(3, 43, 224)
    given = x.cuda(), MXFP4Weight.from_float(w).to("cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = linear(*given, activations="fp8")
    graph.replay()
    assert_close(y, exact_dense(x, w, None, "fp8"))
    assert len([*tmp_path.rglob("*.passed-on-*")]) == 2


@pytest.mark.hopper
def test_threads_may_meet_the_same_new_kernel(new_process):
    inputs, results = operands(5, 48, 320), []
    threads = [threading.Thread(target=lambda: results.append(gemm(*inputs))) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert len(results) == 4
    for result in results:
        assert_right(result, *inputs)
