import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.functional import pad

from mxfp4_mm import InputError, MXFP4Linear, UnsupportedError, dequantize, quantize
from mxfp4_mm.harness.compare import compare
from tests.helpers import DEVICES


def rounded(x):
    return dequantize(*quantize(pad(x.bfloat16(), (0, -x.shape[-1] % 32))), torch.float64)


def make(k, n, bias=True):
    torch.manual_seed(k * n)
    linear = nn.Linear(k, n, bias=bias, dtype=torch.bfloat16)
    nn.init.normal_(linear.weight)
    return linear, torch.randn(2, 3, k, dtype=torch.bfloat16)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("k", "n", "bias"), [(128, 48, True), (70, 10, False), (1, 1, True), (96, 257, True)]
)
def test_any_size_matches_the_definition(device, k, n, bias):
    linear, x = make(k, n, bias)
    expected = (rounded(x) @ rounded(linear.weight).T).bfloat16()
    expected = expected + linear.bias.detach() if bias else expected
    result = MXFP4Linear.from_linear(linear).to(device)(x.to(device))
    assert compare(result.cpu(), expected).passed
    assert result.is_contiguous()


def test_other_float_types_go_in_and_come_out():
    linear, x = make(64, 16, bias=False)
    layer = MXFP4Linear.from_linear(linear)
    result = copy.deepcopy(layer).float()(x.float())
    assert result.dtype == torch.float32
    assert torch.equal(result, layer(x).float())


@pytest.mark.parametrize("shape", [(1, 2, 16), (1, 32)], ids=["gpt-oss", "Quark"])
def test_checkpoint_layouts(shape):
    blocks = torch.zeros(32, dtype=torch.uint8)
    blocks[0], blocks[16] = 0x21, 0xF3  # 0.5 then 1; and 1.5 then -6
    layer = MXFP4Linear.from_packed(
        blocks.view(shape), torch.tensor([[127, 129]], dtype=torch.uint8)
    )
    weights = layer(torch.eye(64, dtype=torch.bfloat16)).flatten()
    assert weights[[0, 1, 32, 33]].tolist() == [0.5, 1, 6, -24]
    assert weights.count_nonzero() == 4


@pytest.mark.parametrize("assign", [False, True])
def test_the_state_dict_is_the_standard_layout_and_survives_safetensors(tmp_path, assign):
    linear, x = make(70, 10)
    model = nn.Sequential(MXFP4Linear.from_linear(linear))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    state = load_file(tmp_path / "model.safetensors")
    packed, scales = quantize(pad(linear.weight, (0, 26)))
    assert state.keys() == {"0.weight", "0.weight_scale", "0.bias"}
    assert torch.equal(state["0.weight"], packed) and torch.equal(state["0.weight_scale"], scales)
    fresh = nn.Sequential(MXFP4Linear(70, 10, device="meta" if assign else "cpu"))
    fresh.load_state_dict(state, assign=assign)
    assert torch.equal(fresh(x), model(x))


def test_loading_fills_the_layers_own_tensors():
    """A captured graph holds their addresses."""
    linear, x = make(70, 10)
    saved, layer = MXFP4Linear.from_linear(linear), MXFP4Linear(70, 10)
    before = list(layer.buffers())
    layer.load_state_dict(saved.state_dict())
    assert all(old is new for old, new in zip(before, layer.buffers(), strict=True))
    assert torch.equal(layer(x), saved(x))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"weight": torch.zeros(16, 64)},
            r"weight: expected torch.uint8 \[16, 32\], got torch.float32",
        ),
        ({"weight_scale": None}, r'Missing key.*"weight_scale"'),
        ({"extra": torch.zeros(1)}, r'Unexpected key.*"extra"'),
    ],
)
def test_a_wrong_state_dict_is_named(change, message):
    layer = MXFP4Linear(64, 16)
    state = {
        key: value for key, value in (layer.state_dict() | change).items() if value is not None
    }
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state)


def test_it_compiles_and_says_that_it_is_for_inference():
    linear, x = make(70, 10)
    layer = MXFP4Linear.from_linear(linear)
    result = torch.compile(layer, fullgraph=True, backend="aot_eager")(x.requires_grad_())
    assert torch.equal(result, layer(x))
    with pytest.raises(UnsupportedError, match="inference only"):
        result.sum().backward()


BYTES = torch.zeros(4, 32, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MXFP4Linear(0, 4), "in_features: expected a positive integer, got 0"),
        (lambda: MXFP4Linear(64, 4)(torch.zeros(65)), r"x: expected shape \[..., 64\], got \[65\]"),
        (lambda: MXFP4Linear.from_linear(nn.ReLU()), "linear: expected a torch.nn.Linear"),
        (lambda: MXFP4Linear.from_packed(BYTES.view(2, 2, 2, 16), BYTES), "blocks: expected one"),
        (lambda: MXFP4Linear.from_packed(BYTES, BYTES), r"scales: expected shape \[4, 2\]"),
        (lambda: MXFP4Linear.from_packed(BYTES, BYTES[:, :2], torch.zeros(3)), "bias: expected"),
        (lambda: MXFP4Linear.from_packed(BYTES, BYTES[:, :2], in_features=5), "expected 33 to 64"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
