"""What a public call launches on an H100, with a driver that only takes notes."""

import struct
from dataclasses import replace

import pytest
import torch

from mxfp4_mm import MXFP4Weight, gemm, grouped_linear, linear, pack_weight, plan, precompile
from mxfp4_mm.backends.cuda import driver, family, quantize, tiled
from mxfp4_mm.backends.families import family_for
from mxfp4_mm.ops.moe import gated_rows
from mxfp4_mm.strategies.auto import auto_choice
from tests.backends.cuda.cases import H100, product_of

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
                    "I" if name in ("m", "n", "blocks", "row_words", "share") else "Q", packed, at
                )[0]
                for name, at in build.arguments.offsets.items()
            }
            seen.append((build.name, dict(build.macros), fields | {"grid": grid}))

        return launch

    target = replace(H100, device=torch.device("cpu"))
    monkeypatch.setattr("mxfp4_mm.runtime.machine.target_of", lambda device: target)
    monkeypatch.setattr(family, "launcher", launcher)
    monkeypatch.setattr(
        family, "allocate_on_gpu", lambda size, _, dtype: torch.empty(size, dtype=dtype)
    )
    for name in ("load_kernels", "use_context", "require_right", "current_stream_handle"):
        monkeypatch.setattr(family, name, lambda *arguments: 0)
    for module in (quantize, tiled):
        monkeypatch.setattr(module, "borrow_on_gpu", lambda *arguments: TEMPORARY)
        monkeypatch.setattr(module, "give_back_on_gpu", id)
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
        ((300,), "fp8", ["quantize_a", "tiled"]),
    ],
)
def test_linear_gives_each_kernel_its_own_operands(launches, rows, activations, kernels, dtype):
    x, bias = torch.empty(*rows, K, dtype=dtype), torch.empty(N, dtype=dtype)
    y = linear(x, ONE, bias, activations=activations)
    if dtype is torch.float16 and kernels == ["tiled"]:
        kernels = ["quantize_a", "tiled"]  # which rounds x to bf16
    assert (y.shape, y.dtype) == ((*rows, N), dtype)
    assert plan(x, ONE, bias, activations=activations).backend == "hopper"
    assert [name for name, _, _ in launches] == kernels
    (_, first_macros, first), (_, macros, last) = launches[0], launches[-1]
    assert first_macros["HALF_X"] == macros["HALF_OUT"] == (dtype is torch.float16)
    assert first_macros.get("ACTIVATIONS", 1) == ["bf16", "fp8", "mxfp4"].index(activations)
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


@pytest.fixture
def routed(launches, monkeypatch):
    """The first half of a mixture for some tokens, with torch's steps around our kernels."""
    monkeypatch.setattr("mxfp4_mm.ops.moe._steps_for", lambda *arguments: None)

    def call(tokens, activations, dtype=torch.bfloat16):
        x, index = torch.zeros(tokens, K, dtype=dtype), torch.tensor([[2, 0]] * tokens)
        return x, *gated_rows(x, index, CODES, SCALES, None, activations, 1.5, None, 0.0, False)

    return call


@pytest.mark.parametrize(
    ("tokens", "activations", "kernels", "rows_read"),
    [
        (1, "bf16", ["direct"], 2),
        (200, "bf16", ["quantize_a", "tiled"], 400),  # which makes a sorted copy
        (100, "fp8", ["quantize_a", "tiled"], 100),  # which quantizes each token once
    ],
)
def test_the_experts_first_product_gathers_and_gates(
    launches, routed, tokens, activations, kernels, rows_read
):
    x, rows, ends, _ = routed(tokens, activations)
    assert rows.shape == (2 * tokens, N // 2) and ends.tolist() == [tokens, tokens, 2 * tokens]
    assert ends.as_strided([2 * tokens], [1], 3).tolist() == [*range(tokens)] * 2
    assert [name for name, _, _ in launches] == kernels
    (_, first_macros, first), (_, macros, last) = launches[0], launches[-1]
    assert (first["x"], first["m"]) == (x.data_ptr(), rows_read)
    assert first["stack"] == last["stack"] == ends.data_ptr()
    assert macros["GATHER"] and first_macros["GATHER"] == (rows_read > tokens)
    assert macros.get("GATHERS_X", False) == (rows_read == tokens)
    assert (macros["GATE"], macros["SWIGLU"]) == (2, "0x3fc00000,0x7f800000,0x0")
    assert (last["m"], last["n"], last["out"]) == (2 * tokens, N, rows.data_ptr())


@pytest.mark.parametrize("columns", [slice(8, None, 2), slice(1, K + 1)], ids=["strided", "offset"])
def test_the_experts_first_product_gets_a_copy_of_an_x_that_it_cannot_read(
    launches, routed, columns
):
    x, index = torch.zeros(1, 2 * K + 8, dtype=torch.bfloat16)[:, columns], torch.tensor([[2, 0]])
    gated_rows(x, index, CODES, SCALES, None, "bf16", 1.5, None, 0.0, False)
    ((_, _, fields),) = launches
    assert fields["x"] != x.data_ptr() and fields["x"] % 16 == 0
    assert (fields["m"], fields["codes"]) == (2, CODES.data_ptr())


@pytest.mark.parametrize("rows", [(2,), (3, 100)])
def test_a_matrixs_gate_is_in_its_kernel_which_gathers_nothing(launches, rows):
    x, gate = torch.empty(*rows, K, dtype=torch.bfloat16), (1.0, None, 0.0, False)
    y = torch.ops.mxfp4_mm.gated_linear(x, ONE.codes, ONE.scales, None, "bf16", *gate)
    ((_, macros, fields),) = launches
    assert (macros["GATE"], macros["GATHER"], y.shape) == (2, 0, (*rows, N // 2))
    assert (fields["m"], fields["n"], fields["out"]) == (x.numel() // K, N, y.data_ptr())


def test_no_block_is_left_with_only_the_short_tiles_of_even_groups(launches):
    """Blocks take tiles in turn, and groups of one size have theirs in one pattern."""
    ends = torch.tensor([2048, 4096, 6144], dtype=torch.int32)
    grouped_linear(torch.empty(6144, K, dtype=torch.bfloat16), STACK, ends)
    _, macros, fields = launches[-1]
    clusters = fields["grid"][0] // macros["MULTICAST"]
    assert fields["grid"][0] > 128 and macros["LEAST_M"] < macros["TILE_M"]
    for height in (2, 3, 4):
        assert {turn * clusters % height for turn in range(height)} == {*range(height)}


def test_an_adapter_or_a_plug_in_gets_the_experts_steps_apart(
    launches, routed, plugin, monkeypatch
):
    routed(1, "bf16", torch.float32)
    assert [macros["GATE"] for _, macros, _ in launches] == [0]
    plugin(
        "ones.py",
        """
        from mxfp4_mm import Plan, Strategy
        run = lambda x, codes, *others: x.new_full((len(x), codes.shape[1]), 30)
        plan = lambda problem: Plan("ones", "torch", "", run)
        STRATEGY = Strategy("ones", "", lambda problem: None, plan, accepts=lambda operation: True)
        """,
    )
    monkeypatch.setenv("MXFP4_STRATEGY", "ones")
    assert (routed(1, "bf16")[1] == 900).all() and len(launches) == 1


@pytest.mark.parametrize(
    ("arch", "activations", "m", "expected"),
    [
        ("sm_80", "bf16", 1, ("fused", "hopper")),
        ("sm_86", "mxfp4", 512, ("fused", "hopper")),
        ("sm_89", "fp8", 513, ("expand-blas", "hopper")),
        ("sm_90", "bf16", 4096, ("fused", "hopper")),
        ("sm_100", "bf16", 4096, ("expand-blas", "hopper")),
        ("sm_100", "fp8", 4096, ("fused", "triton")),
        ("sm_120", "mxfp4", 1, ("fused", "triton")),
        ("sm_80", "task", 4096, ("fused", "triton")),
    ],
)
def test_what_each_nvidia_gpu_runs(arch, activations, m, expected):
    pytest.importorskip("triton")
    problem = product_of(activations, 8192, K, arch=arch).problem(m)
    assert (auto_choice(problem).name, family_for(problem).backend) == expected


def test_without_cuda_bindings_an_a100_runs_triton(monkeypatch):
    monkeypatch.setattr(family, "_has_bindings", lambda settings: False)
    assert family_for(product_of("bf16", N, K, arch="sm_80").problem()).backend == "triton"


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
    assert checked == before and 4 < len(checked) < 50
