"""Tokens a second of the whole vLLM engine on one GPU: the plug-in against each stock backend.

    python -m benchmarks.serving [llama] [gpt-oss] [--json FILE]

It needs vLLM and this package, and downloads nothing. A model's engines start together, with the
same random weights, and are then timed in turn. The exit code is 1 if a required ratio is missed,
an engine does not start, the results disagree, or a kernel of ours compiles while serving.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import zlib
from collections.abc import Sequence
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mxfp4_mm.models.formats import WRITERS, Contents
from mxfp4_mm.support.files import require_writable, write_json

Record = dict[str, Any]
OURS, STOCK = "mxfp4-mm", ("auto", "marlin", "humming")
CONTEXT, SETTLING = 48, 6  # a decoding request's prompt, and its untimed steps at either end


class Model(NamedTuple):
    kind: str  # what vLLM's options call its MXFP4 layers
    cache_gib: float  # enough keys and values for 128 requests, and little more
    required: dict[int, float]  # the least ratio by batch; any other cell needs 1
    config: Record


MODELS = {
    "llama": Model(
        "linear",
        2.0,
        dict.fromkeys(range(1, 33), 1.2),
        {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "vocab_size": 128256,
            "max_position_embeddings": 8192,
            "quantization_config": WRITERS["compressed-tensors"](
                Contents({"": "bf16"}, ["lm_head"], False)
            ),
        },
    ),
    "gpt-oss": Model(
        "moe",
        1.2,
        {1: 1.15},
        {
            "architectures": ["GptOssForCausalLM"],
            "model_type": "gpt_oss",
            "hidden_size": 2880,
            "intermediate_size": 2880,
            "num_hidden_layers": 24,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "vocab_size": 201088,
            "num_local_experts": 32,
            "num_experts_per_tok": 4,
            "sliding_window": 128,
            "quantization_config": {"quant_method": "mxfp4"},
        },
    ),
}


def fill_at_random(model: torch.nn.Module, config: Any) -> None:
    """vLLM's dummy weights are so small that a router's bias alone would choose the experts."""
    hidden, width = config.hidden_size, config.intermediate_size
    for name, parameter in model.named_parameters():
        into, random = parameter.data, torch.Generator(parameter.device)
        random.manual_seed(zlib.crc32(name.encode()))
        if ".w13_" in name or ".w2_" in name:  # each backend pads these in its own way
            n, k = (2 * width, hidden) if ".w13_" in name else (hidden, width)
            into = into.zero_()[:, :n]
            into = into if "bias" in name else into[..., : k // (32 if "scale" in name else 2)]
        values = torch.empty(into.shape, dtype=into.dtype, device=into.device)
        if into.dtype is torch.uint8:
            values.random_(*((116, 119) if "scale" in name else (0, 256)), generator=random)
        elif "norm" in name:
            values.fill_(1)
        else:
            spread = (
                1 if "embed" in name else 0.02 if "lm_head" in name or "router" in name else 0.004
            )
            values.normal_(0, spread, generator=random)
        into.copy_(values)


class Engine:
    """One backend's engine, in the process that times it."""

    def __init__(self, name: str, backend: str, asked: argparse.Namespace, folder: Path) -> None:
        from vllm import LLM
        from vllm.model_executor.model_loader import register_model_loader
        from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

        @register_model_loader("random")
        class Loader(DummyModelLoader):
            def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
                fill_at_random(model, model_config.hf_config)

        model, config = MODELS[name], MODELS[name].config | asked.config
        write_json(folder / "config.json", config)
        # Without this, stock gives a weight-only checkpoint MXFP4 activations where it can.
        activations = {"activation": "fp8_per_token" if asked.fp8 else None}
        options = {
            "dtype": "bfloat16",
            "max_model_len": max(asked.prefill, CONTEXT) + asked.steps + 2 * SETTLING,
            "max_num_seqs": max(4, *asked.batches),
            "max_num_batched_tokens": max(4 * asked.prefill, CONTEXT * max(asked.batches)),
            "kv_cache_memory_bytes": int(model.cache_gib * 2**30),
            "gpu_memory_utilization": 0.01,  # of which vLLM only checks that so much is free
            "compilation_config": {
                "cudagraph_capture_sizes": asked.batches,
                # To time kernels while the other engines start would be to choose them by noise.
                "inductor_compile_config": {"combo_kernels": True, "benchmark_combo_kernel": False},
            },
            f"{model.kind}_backend": "auto" if backend == OURS else backend,
        }
        if asked.fp8 or model.kind == "linear":
            options["quantization_config"] = {model.kind: activations}
        fixed = {
            "load_format": "random",
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
        }
        self.llm = LLM(str(folder), **options | asked.options | fixed)
        self.kind, self.vocabulary, self.asked = model.kind, config["vocab_size"], asked

    def _requests(self, count: int, length: int, new: int, **more: Any) -> tuple[list[Record], Any]:
        from vllm import SamplingParams

        random = torch.Generator().manual_seed(1)
        rows = torch.randint(3, self.vocabulary, (count, length), generator=random).tolist()
        how = SamplingParams(
            temperature=0, max_tokens=new, ignore_eos=True, detokenize=False, **more
        )
        return [{"prompt_token_ids": row} for row in rows], how

    def kernels(self) -> list[str]:
        """What vLLM says that the quantized layers run on."""
        from vllm.model_inspection import collect_layer_backends

        found = self.llm.apply_model(collect_layer_backends)[0]
        own = (each for each in found if each.kind == self.kind and each.backend != "unquantized")
        return [" ".join([each.backend, *map("=".join, each.details)]) for each in own]

    def logprobs(self) -> list[float]:
        done = self.llm.generate(*self._requests(1, 33, 1, prompt_logprobs=0), use_tqdm=False)
        return [next(iter(each.values())).logprob for each in done[0].prompt_logprobs[1:]]

    def _decoding(self, batch: int) -> float:
        """From the steps in which every request is decoding."""
        steps, ends = self.asked.steps, []
        prompts, how = self._requests(batch, CONTEXT, steps + 2 * SETTLING)
        for prompt in prompts:
            self.llm.llm_engine.add_request(str(time.perf_counter_ns()), prompt, how)
        while self.llm.llm_engine.has_unfinished_requests():
            self.llm.llm_engine.step()
            ends.append(time.perf_counter())
        return batch * steps / (ends[SETTLING + steps] - ends[SETTLING])

    def _prefill(self, count: int, length: int) -> float:
        requests, start = self._requests(count, length, 1), time.perf_counter()
        self.llm.generate(*requests, use_tqdm=False)
        return count * length / (time.perf_counter() - start)

    def rates(self) -> dict[str, float]:
        rates = {f"Batch {batch}": self._decoding(batch) for batch in self.asked.batches}
        for count, length in ((1, self.asked.prefill // 4), (4, self.asked.prefill)):
            times = [self._prefill(count, length) for _ in range(3)]
            rates[f"Prefill {count} x {length}"] = statistics.median(times)
        torch.cuda.empty_cache()  # for the engine whose turn is next
        return rates


def work(
    name: str, backend: str, asked: argparse.Namespace, folder: Path, pipe: Connection
) -> None:
    """Sends what it is once it is warm, and then a round of rates each time that it is asked."""
    os.dup2(2, 1)  # vLLM logs to stdout
    os.environ.update(
        VLLM_MXFP4_MM=str(int(backend == OURS)),
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        VLLM_HOST_IP="127.0.0.1",
        HF_HUB_OFFLINE="1",
        VLLM_CACHE_ROOT=str(folder / "vllm"),
    )
    if backend == OURS:  # in empty caches, each binary of ours leaves a mark as it passes its check
        os.environ.update(MXFP4_CACHE_DIR=str(folder), TRITON_CACHE_DIR=str(folder / "triton"))
    engine = Engine(name, backend, asked, folder)
    kernels, at_start = engine.kernels(), {*folder.rglob("*.passed-on-*")}
    if (backend == OURS) != (kernels in (["MXFP4LinearMethod"], ["MXFP4ExpertsMethod"])):
        raise SystemExit(f"{backend} runs on {kernels}; is the package installed?")
    if backend == OURS and torch.cuda.is_available() and not at_start:
        raise SystemExit("no kernel of ours left a mark, so a late one would go unseen")
    logprobs, _ = engine.logprobs(), engine.rates()
    late = sorted(path.name for path in {*folder.rglob("*.passed-on-*")} - at_start)
    pipe.send({"kernels": kernels, "logprobs": logprobs, "compiled_late": late})
    while pipe.recv():
        pipe.send(engine.rates())


def measure(name: str, asked: argparse.Namespace, folder: Path) -> dict[str, Record]:
    """A record for each backend that started."""
    context, pipes, workers = multiprocessing.get_context("spawn"), {}, []
    records: dict[str, Record] = {}
    try:
        for backend in (OURS, *asked.stock):
            pipes[backend], theirs = context.Pipe()
            own = folder / name / backend
            workers += [context.Process(target=work, args=(name, backend, asked, own, theirs))]
            workers[-1].start()
            theirs.close()
        for backend, pipe in pipes.items():
            with contextlib.suppress(EOFError):  # it has printed its error, and `report` names it
                records[backend] = pipe.recv() | {"rounds": []}
        for turn in range(asked.rounds):
            for backend in [*records][:: -1 if turn % 2 else 1]:
                pipes[backend].send(True)
                records[backend]["rounds"].append(pipes[backend].recv())
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
    return records


def report(name: str, backends: Sequence[str], records: dict[str, Record]) -> list[str]:
    """Prints the table, and gives what falls short. `backends` are the stock ones asked for."""
    faults = [f"{each} did not start" for each in (OURS, *backends) if each not in records]
    stock = [backend for backend in backends if backend in records]
    if OURS not in records or not stock:
        return faults
    ours, cells = records[OURS], [*records[OURS]["rounds"][0]]
    rates = {
        backend: [statistics.median(each[cell] for each in own["rounds"]) for cell in cells]
        for backend, own in records.items()
    }
    ratios = [rate / max(rates[each][i] for each in stock) for i, rate in enumerate(rates[OURS])]
    print(f"\n| {name} |", " | ".join(cells), "|\n" + "|---" * (len(cells) + 1) + "|")
    for backend, row in rates.items():
        print(f"| {backend} |", " | ".join(f"{rate:,.0f}" for rate in row), "|")
    print("| Over the best stock |", " | ".join(f"{ratio:.2f}" for ratio in ratios), "|")
    least = {f"Batch {batch}": ratio for batch, ratio in MODELS[name].required.items()}
    faults += [
        f"{cell} is {ratio:.3f} times stock, and {least.get(cell, 1)} is required"
        for cell, ratio in zip(cells, ratios, strict=True)
        if ratio < least.get(cell, 1)
    ]
    for backend in stock:  # by the median, since a last bit can change one token's experts
        pairs = zip(ours["logprobs"], records[backend]["logprobs"], strict=True)
        gap = float(torch.tensor([abs(a - b) for a, b in pairs]).quantile(0.5))
        kernels = " and ".join(records[backend]["kernels"])
        print(f"{backend} ran {kernels}. Its log-probabilities are a median of {gap:.4f} off ours.")
        faults += [f"the results disagree with {backend}'s"] * (not gap < 0.05)
    faults += [f"{mark} was compiled while serving" for mark in ours["compiled_late"]]
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="*", default=[*MODELS], help=" or ".join(MODELS))
    add("--stock", nargs="+", default=STOCK, help="vLLM's backends to compare with")
    add("--fp8", action="store_true", help="FP8 activations on both sides")
    add("--batches", nargs="+", type=int, default=[1, 4, 8, 16, 32, 128])
    add("--prefill", type=int, default=2048, help="the longest prompt")
    add("--steps", type=int, default=48, help="timed steps of decoding")
    add("--rounds", type=int, default=5, help="each figure is the median of so many")
    add("--config", type=json.loads, default={}, help="changes to the model's config, as JSON")
    add("--options", type=json.loads, default={}, help="more arguments of vllm.LLM, as JSON")
    add("--json", type=Path, help="a file for every round's figures")
    asked = parser.parse_args()
    if unknown := {*asked.models} - {*MODELS}:
        parser.error(f"expected {' or '.join(MODELS)}, got {', '.join(unknown)}")
    if asked.json:
        require_writable(asked.json)
    results, faults = {}, []
    with tempfile.TemporaryDirectory() as folder:
        for name in asked.models:
            results[name] = measure(name, asked, Path(folder))
            faults += [f"{name}: {fault}" for fault in report(name, asked.stock, results[name])]
            if asked.json:
                device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
                versions = {each: version(each) for each in ("torch", "vllm")}
                write_json(asked.json, {"device": device, "fp8": asked.fp8} | versions | results)
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
