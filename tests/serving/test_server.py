"""One request to `vllm serve`, on loopback."""

import json
import socket
import time
from http.client import HTTPConnection

import pytest

from tests.models.tiny import save_tokenizer
from tests.serving.conftest import OPTIONS, PROMPTS
from tests.serving.saved import Saved

pytestmark = pytest.mark.slow

SPY = """
from pathlib import Path
from mxfp4_mm import Strategy
from mxfp4_mm.strategies.registry import plan_strategy

def plan(problem):
    ours = plan_strategy("fused", problem)

    def run(x, *others):
        with Path(__file__).with_name("calls").open("a") as file:
            print(len(x), problem.operation.groups, file=file)
        return ours.run(x, *others)

    return ours._replace(run=run)

SPY = Strategy("spy", "", lambda _: None, plan, accepts=lambda _: True)
"""


def flag(name, value):
    if value is True:
        return f"--{name}"
    return f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"


def test_the_server_answers_and_follows_routes_to_a_plug_in(start, plugin, tmp_path):
    saved = Saved(tmp_path, "qwen3_moe", "compressed-tensors", {"": "bf16"})
    prompt, calls = PROMPTS[0], tmp_path / "calls"
    save_tokenizer(saved.folder)
    plugin("spy.py", SPY)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = OPTIONS | {"host": "127.0.0.1", "port": port, "enforce_eager": True}
    command = "-m", "vllm.entrypoints.cli.main", "serve", saved.folder
    variables = {"MXFP4_STRATEGY": "33-200:spy,fused", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    with start(*command, *map(flag, options, options.values()), **variables) as server:
        deadline = time.monotonic() + 900
        while "Application startup complete" not in (log := server.log.read_text()):
            assert server.poll() is None and time.monotonic() < deadline, log[-8000:]
            time.sleep(0.5)
        calls.write_text("")
        asked = json.dumps({"prompt": prompt, "max_tokens": 2, "prompt_logprobs": 0})
        client = HTTPConnection("127.0.0.1", port, timeout=300)
        client.request("POST", "/v1/completions", asked, {"Content-Type": "application/json"})
        given = json.load(client.getresponse())["choices"][0]["prompt_logprobs"]
    pairs = zip(given[1:], prompt[1:], strict=True)
    saved.assert_gives([prompt], [[each[str(token)]["logprob"] for each, token in pairs]])
    # The prompt's 40 tokens, of 4 experts each, in both layers. The next one takes another route.
    assert calls.read_text().splitlines() == ["40 1", "40 1", "160 4", "160 4"] * 2
