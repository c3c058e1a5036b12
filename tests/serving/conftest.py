import contextlib
import json
import os
import signal
import subprocess
import sys
from importlib.metadata import entry_points
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from tests.conftest import ROOT
from tests.serving import on_cpu

HAS_GPU = torch.cuda.is_available()
PROMPTS = torch.randint(1, 127, (2, 40), generator=torch.Generator().manual_seed(0)).tolist()
OPTIONS = {
    "dtype": "bfloat16",
    "max_model_len": 128,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 128,
    "kv_cache_memory_bytes": 16 << 20,
    "gpu_memory_utilization": 0.05,
} | ({} if HAS_GPU else on_cpu.OPTIONS)


@pytest.fixture
def start(tmp_path):
    """`with start(*arguments, **variables)` runs Python where vLLM works. Its output is `log`."""
    if not find_spec("vllm"):
        pytest.skip("needs vLLM; .ci/run shows how to install it with no GPU")
    if not entry_points(group="vllm.general_plugins", name="mxfp4_mm"):
        pytest.fail("vLLM finds the plug-in by its entry point, so run `pip install -e .` again")
    own = {
        "VLLM_MXFP4_MM": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CACHE_ROOT": str(tmp_path / "cache"),
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(tmp_path), os.environ.get("PYTHONPATH", "")]),
    }
    if not HAS_GPU:
        own |= on_cpu.VARIABLES
        (found := tmp_path / "on_cpu-0.dist-info").mkdir()
        (found / "METADATA").write_text("Name: on_cpu\nVersion: 0\n")
        entry = f"[vllm.general_plugins]\non_cpu = {on_cpu.__name__}:register\n"
        (found / "entry_points.txt").write_text(entry)

    @contextlib.contextmanager
    def started(*arguments, **variables):
        command, log = [sys.executable, *map(str, arguments)], tmp_path / "log"
        with log.open("w") as file:
            streams = {"stdout": file, "stderr": file, "start_new_session": True}
            process = subprocess.Popen(command, env=os.environ | own | variables, **streams)
        process.log = log
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):  # its workers too, if it has any left
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    return started


@pytest.fixture
def run(start):
    """The same, to its end. Gives its output."""

    def finished(*arguments, succeeds=True, **variables):
        with start(*arguments, **variables) as process:
            assert (process.wait(900) == 0) == succeeds, process.log.read_text()[-8000:]
        return process.log.read_text()

    return finished


@pytest.fixture
def engine(run, tmp_path):
    """`engine(folder, **options)` scores and continues prompts. On a GPU it has CUDA graphs."""

    def served(folder, prompts=PROMPTS, **options):
        if HAS_GPU and torch.cuda.device_count() < options.get("tensor_parallel_size", 1):
            pytest.skip("needs two GPUs, or none")
        options = OPTIONS | {"model": str(folder), "skip_tokenizer_init": True} | options
        (job := tmp_path / "job.json").write_text(
            json.dumps({"options": options, "prompts": prompts})
        )
        log = run("-m", "tests.serving.engine", job)
        return SimpleNamespace(log=log, **json.loads(job.read_text()))

    return served
