"""What a public call launches on an H100, with a driver that only takes notes."""

import struct
from dataclasses import replace

import pytest
import torch

from mxfp4_mm import MXFP4Weight, gemm, grouped_linear, linear, pack_weight, plan, precompile
from mxfp4_mm.backends.cuda import driver, family, quantize
from tests.backends.cuda.cases import H100

pytest.importorskip("cuda.bindings", reason="needs cuda-bindings: the nvrtc extra")

N, K, TEMPORARY = 4096, 4096, 0x7000
CODES, SCALES = (torch.empty(3, N, K // per, dtype=torch.uint8) for per in (2, 32))
ONE, STACK = MXFP4Weight(CODES[0], SCALES[0], K), MXFP4Weight(CODES, SCALES, K)


@pytest.fixture
def launches(monkeypatch):
    """Each launch's kernel, macros and arguments by name."""
    seen = []

    def launcher(build, target):
        def launch(stream, packed, *grid):
            fields = {
                name: struct.unpack_from(
                    "I" if name in ("m", "n", "blocks", "row_words") else "Q", packed, at
                )[0]
                for name, at in build.arguments.offsets.items()
            }
            seen.append((build.name, dict(build.macros), fields))

        return launch

    target = replace(H100, device=torch.device("cpu"))
    monkeypatch.setattr("mxfp4_mm.runtime.machine.target_of", lambda device: target)
    monkeypatch.setattr(family, "launcher", launcher)
    monkeypatch.setattr(
        family, "allocate_on_gpu", lambda size, _, dtype: torch.empty(size, dtype=dtype)
    )
    for name in ("load_kernels", "use_context", "require_right", "current_stream_handle"):
        monkeypatch.setattr(family, name, lambda *arguments: 0)
    monkeypatch.setattr(quantize, "borrow_on_gpu", lambda *arguments: TEMPORARY)
    monkeypatch.setattr(quantize, "give_back_on_gpu", id)
    monkeypatch.setattr(driver, "_address_is_first_word", lambda: False)
    monkeypatch.setattr(driver, "_encode", lambda tensor, address: struct.pack("Q", address))
    return seen


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("rows", "activations", "kernels"),
    [
        ((2,), "bf16", ["direct"]),
        ((2, 3), "mxfp4", ["direct"]),
        ((1, 2, 2), "fp8", ["quantize_a", "direct"]),
        ((3, 100), "bf16", ["tiled"]),
        ((300,), "mxfp4", ["quantize_a", "tiled"]),
        ((300,), "fp8", ["quantize_8bit", "tiled"]),
    ],
)
def test_linear_gives_each_kernel_its_own_operands(launches, rows, activations, kernels, dtype):
    x, bias = torch.empty(*rows, K, dtype=dtype), torch.empty(N, dtype=dtype)
    y = linear(x, ONE, bias, activations=activations)
    assert (y.shape, y.dtype) == ((*rows, N), dtype)
    assert plan(x, ONE, bias, activations=activations).backend == "hopper"
    assert [name for name, _, _ in launches] == kernels
    (_, first_macros, first), (_, macros, last) = launches[0], launches[-1]
    assert first_macros["HALF_X"] == macros["HALF_OUT"] == (dtype is torch.float16)
    assert first_macros["ACTIVATIONS"] == ["bf16", "fp8", "mxfp4"].index(activations)
    assert first.get("x_map", first.get("x")) == x.data_ptr()
    assert len(kernels) == 1 or last.get("x_map", last.get("x")) == first["quantized"] == TEMPORARY
    given = {"codes": ONE.codes, "scales": ONE.scales, "bias": bias, "out": y}
    assert all(last[name] == tensor.data_ptr() for name, tensor in given.items())
    assert (last["m"], last["n"], last["stack"]) == (x.numel() // K, N, 0)


def test_a_stack_and_the_tasks_call_get_their_own_kernels(launches):
    x, ends = torch.empty(64, K, dtype=torch.bfloat16), torch.empty(3, dtype=torch.int32)
    grouped_linear(x, STACK, ends)
    _, macros, fields = launches.pop()
    assert (macros["GROUPED"], macros["SHUFFLED"], fields["stack"]) == (1, 0, ends.data_ptr())
    codes, scales = pack_weight(torch.zeros(16, K, dtype=torch.bfloat16))
    gemm(x[None, :4], codes, scales)
    _, macros, fields = launches.pop()
    assert (macros["SHUFFLED"], fields["m"], fields["scales"]) == (1, 4, scales.data_ptr())


@pytest.mark.parametrize("weight", [ONE, STACK], ids=["matrix", "stack"])
@pytest.mark.parametrize("activations", ["bf16", "fp8"])
def test_precompile_loads_and_checks_what_any_m_gets(launches, monkeypatch, weight, activations):
    checked = set()
    monkeypatch.setattr(family, "require_right", lambda binaries, *_: checked.update(binaries))
    monkeypatch.setattr(torch.cuda, "device", lambda device: torch.no_grad())
    precompile(weight, activations=activations)
    before, ends = set(checked), torch.empty(3).int() if weight is STACK else None
    for m in (*range(1, 600, 7), *range(600, 30000, 997)):
        plan(torch.empty(1, K).bfloat16().expand(m, K), weight, activations=activations, ends=ends)
    assert checked == before and 4 < len(checked) < 40
