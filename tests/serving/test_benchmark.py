"""The logic of benchmarks/serving.py. Its figures mean nothing on a CPU."""

import json

import pytest

from benchmarks.serving import OURS, report
from tests.serving.conftest import HAS_GPU, OPTIONS


def record(*rates, **changes):
    rounds = [dict.fromkeys(("Batch 32", "Batch 128"), rate) for rate in rates]
    return {"kernels": ["K"], "logprobs": [-1.0], "compiled_late": [], "rounds": rounds} | changes


@pytest.mark.parametrize(
    ("ours", "faults"),
    [
        (record(1, 121, 122), []),
        (record(119), ["Batch 32 is 1.190 times stock, and 1.2 is required"]),
        (record(99), ["Batch 32 is 0.990", "Batch 128 is 0.990 times stock, and 1 is required"]),
        (record(121, logprobs=[float("nan")]), ["disagree with slow", "disagree with fast"]),
        (record(121, compiled_late=["tiled"]), ["tiled was compiled while serving"]),
        (None, [f"{OURS} did not start"]),
    ],
)
def test_the_median_is_held_to_the_best_stock_backend(ours, faults):
    records = {"slow": record(50), "fast": record(100)} | ({OURS: ours} if ours else {})
    for found, expected in zip(report("llama", ["slow", "fast"], records), faults, strict=True):
        assert expected in found


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="with a GPU, run the benchmark itself")
def test_it_times_the_plug_in_and_stock_on_the_same_weights(start, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 128}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 8}
    little = "--batches=2", "--prefill=16", "--steps=1", "--rounds=1", "--stock=emulation"
    changes = f"--config={json.dumps(sizes)}", f"--options={json.dumps(OPTIONS)}"
    saved = tmp_path / "figures.json"
    with start("-m", "benchmarks.serving", "llama", *little, *changes, "--json", saved) as process:
        process.wait(900)
    log = process.log.read_text()
    assert "| Over the best stock |" in log and "disagree" not in log, log[-8000:]
    records = json.loads(saved.read_text())["llama"]
    assert records[OURS]["kernels"] == ["MXFP4LinearMethod"]
    assert records["emulation"]["kernels"][0].startswith("EmulationMxfp4LinearKernel")
    assert records[OURS]["logprobs"] == pytest.approx(records["emulation"]["logprobs"], abs=0.01)
