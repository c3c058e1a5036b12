"""The graph strategy beside other threads, under torch.compile, and with many shapes."""

import ctypes
import shutil
import threading
import time
from contextlib import contextmanager

import pytest
import torch

from mxfp4_mm import MXFP4Linear, UnsupportedError, capture_graphs, gemm
from mxfp4_mm.backends import graphs
from mxfp4_mm.backends.capture import _loaded_library
from mxfp4_mm.backends.graphs import GRAPHS, IDLE_CALLS, MAX_GRAPHS, GraphCache
from mxfp4_mm.layouts import unpack_weight
from mxfp4_mm.problem import Problem, Settings
from tests.helpers import assert_right, operands

SETTINGS = Settings()


@contextmanager
def other_thread(work):
    """Run `work` over and over on another thread, and give the list of what it raised."""
    stop, errors = threading.Event(), []

    def loop():
        while not stop.wait(0.0002):
            try:
                work()
            except RuntimeError as error:
                errors.append(error)

    thread = threading.Thread(target=loop)
    thread.start()
    try:
        yield errors
    finally:
        stop.set()
        thread.join()


@pytest.fixture
def call(monkeypatch):
    """The cache's policy without a GPU. `call(m)` says what happened for that problem."""

    class Replay:
        def __init__(self, *arguments):
            self.finished, self.events = self, iter(["captured"])

        def __call__(self, inputs):
            return next(self.events, "replayed")

        def synchronize(self):
            pass

    monkeypatch.setattr(graphs, "Replay", Replay)
    monkeypatch.setattr("torch.cuda.is_current_stream_capturing", lambda: False)
    others = threading.active_count() - 1  # pytest's plug-ins may have some
    monkeypatch.setattr(threading, "active_count", lambda: len(threading.enumerate()) - others)
    cache = GraphCache()
    return lambda m: cache.run(Problem(m, None, SETTINGS), lambda: "launched")


def test_beside_another_thread_a_capture_must_be_asked_for(call):
    assert call(1) == "captured"
    with other_thread(time.time):
        with pytest.warns(UserWarning, match="other threads are running") as seen:
            assert [call(1), call(2), call(3)] == ["replayed", "launched", "launched"]
        assert len(seen) == 1
        with capture_graphs():
            assert call(2) == "captured"
        assert [call(2), call(3)] == ["replayed", "launched"]


def test_many_values_of_m_seldom_capture(call):
    with pytest.warns(UserWarning, match="16 graphs are already in use"):
        events = [call(m) for _ in range(200) for m in range(100)]
    assert events.count("captured") == MAX_GRAPHS
    later = [call(1000) for _ in range(IDLE_CALLS)]
    assert later[0] == "launched" and later[-1] == "replayed"  # an idle graph gave way
    with capture_graphs():
        assert {call(m) for m in range(2000, 2040)} == {"captured"}


@pytest.fixture
def cases():
    GRAPHS.clear()
    a, *weight = operands(64, 64, 256)
    inputs = [(a[:m], *weight) for m in range(33, 41)]
    return [(each, gemm(*each, strategy="default")) for each in inputs]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:the graph strategy")
def test_another_thread_may_synchronize_the_gpu(cases):
    with capture_graphs():
        gemm(*cases[0][0], strategy="graph")
    with other_thread(torch.cuda.synchronize) as errors:
        for inputs, expected in cases * 3:
            assert torch.equal(gemm(*inputs, strategy="graph"), expected)
    assert errors == [] and len(GRAPHS.replays) == 1


@pytest.mark.gpu
def test_a_capture_records_no_work_from_any_stream_of_torchs_pool(cases):
    streams = [torch.cuda.Stream() for _ in range(32)]
    counters, rounds = torch.zeros(32, dtype=torch.long, device="cuda"), []
    counters[0].add_(0)
    torch.cuda.synchronize()

    def work():
        for stream, counter in zip(streams, counters, strict=True):
            with torch.cuda.stream(stream):
                counter.add_(1)
        rounds.append(1)

    with other_thread(work) as errors, capture_graphs():
        for _ in range(10):
            GRAPHS.clear()
            for inputs, expected in cases:
                assert torch.equal(gemm(*inputs, strategy="graph"), expected)
    torch.cuda.synchronize()
    assert errors == [] and counters.tolist() == [len(rounds)] * 32


@pytest.mark.gpu
def test_under_torch_compiles_own_graphs(monkeypatch):
    monkeypatch.setenv("MXFP4_STRATEGY", "graph")
    a, *weight = operands(9, 64, 256)
    layer = MXFP4Linear.from_packed(*unpack_weight(*weight))
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    with torch.no_grad(), capture_graphs():
        for _ in range(4):
            assert_right(compiled(a).clone(), a, *weight)


def test_the_runtime_is_found_where_it_is_not_among_the_global_symbols(monkeypatch, tmp_path):
    """Under ROCm's torch it is not. A copy of one of Python's own libraries stands in for it."""
    import _ctypes

    (folder := tmp_path / "a folder").mkdir()
    with pytest.raises(UnsupportedError, match="has not loaded libstandin"):
        _loaded_library("libstandin")
    loaded = ctypes.CDLL(shutil.copy(_ctypes.__file__, folder / "libstandin-1f.so.7"))
    assert _loaded_library("libstandin")._handle == loaded._handle
