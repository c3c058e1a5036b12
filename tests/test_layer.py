import copy
import pickle
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn
from torch.nn.functional import pad

from mxfp4_mm import InputError, MXFP4Linear, dequantize, quantize, register_strategy
from mxfp4_mm.harness.compare import compare
from mxfp4_mm.runtime.machine import default_device
from mxfp4_mm.strategies.default import DEFAULT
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
    before = list(layer.parameters())
    layer.load_state_dict(saved.state_dict())
    assert all(old is new for old, new in zip(before, layer.parameters(), strict=True))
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


@pytest.mark.parametrize("activations", ["bf16", "fp8", "mxfp4"])
def test_it_compiles_with_its_gradient(activations):
    linear, x = make(70, 10)
    layer = MXFP4Linear.from_linear(linear, activations=activations)
    result = torch.compile(layer, fullgraph=True, backend="aot_eager")(x.requires_grad_())
    assert torch.equal(result, layer(input=x)) and torch.equal(result, layer(x=x))
    result.sum().backward()
    expected = rounded(linear.weight)[:, :70].sum(0).bfloat16().expand_as(x)
    assert torch.equal(x.grad, expected) and layer.weight.grad is None


def test_an_adapter_trains_on_top():
    torch.manual_seed(0)
    layer = MXFP4Linear.from_linear(nn.Linear(32, 32), activations="bf16")
    adapter, x = nn.Linear(32, 32), torch.randn(64, 32)
    optimizer, losses = torch.optim.Adam(adapter.parameters(), 0.03), []
    for _ in range(60):
        optimizer.zero_grad()
        losses.append((layer(adapter(x)) - layer(x)).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 20


def dcp_load(layer, state, folder):
    import torch.distributed.checkpoint as dcp

    dcp.save(state, checkpoint_id=folder)
    dcp.load(layer.state_dict(), checkpoint_id=folder)
    return layer


def safetensors_load(layer, state, folder):
    source = copy.deepcopy(layer)
    source.load_state_dict(state)
    save_model(source, folder / "m.safetensors")
    load_model(layer, folder / "m.safetensors")
    return layer


def one_at_a_time(layer, state, folder):
    for name, tensor in state.items():
        layer.load_state_dict({name: tensor}, strict=False)
    return layer


def from_meta(layer, state, folder):
    empty = layer.to("meta").to_empty(device="cpu")
    for name, tensor in empty.state_dict().items():
        tensor.copy_(state[name])
    return pickle.loads(pickle.dumps(empty))


def functional(layer, state, folder):
    return lambda x: torch.func.functional_call(layer, state, (x,))


@pytest.mark.filterwarnings("ignore:torch.distributed")
@pytest.mark.parametrize("load", [dcp_load, safetensors_load, one_at_a_time, from_meta, functional])
def test_the_common_ways_of_loading(tmp_path, load):
    linear, x = make(70, 10)
    saved = MXFP4Linear.from_linear(linear)
    assert torch.equal(load(MXFP4Linear(70, 10), saved.state_dict(), tmp_path)(x), saved(x))


def test_in_torchs_encoder_layer_whose_fast_path_reads_the_weight():
    block = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
    x = torch.randn(2, 3, 64)
    layer = MXFP4Linear.from_linear(block.linear1, activations="bf16")
    block.linear1.weight.data = layer.mxfp4_weight.dequantize()
    with torch.no_grad():
        expected, block.linear1 = block(x), layer
        torch.testing.assert_close(block(x), expected, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_follows_nn_linear(device, dtype):
    linear = nn.Linear(64, 16, device=device)
    layer, x = MXFP4Linear.from_linear(linear), torch.randn(3, 64, device=device)
    with torch.autocast(device, dtype):
        assert layer(x).dtype == linear(x).dtype == dtype
        assert layer(x.double()).dtype == torch.float64
        result = layer(x)
    assert torch.equal(result, layer(x.to(dtype)))


def test_the_strategy_reaches_a_layer_with_mxfp4_activations(monkeypatch):
    seen = []
    register_strategy(
        replace(DEFAULT, name="mine", plan=lambda p: seen.append(p[0]) or DEFAULT.plan(p))
    )
    linear, x = make(70, 10)
    layer = MXFP4Linear.from_linear(linear).to(default_device())
    x = x.to(default_device())
    expected = layer(x)
    monkeypatch.setenv("MXFP4_STRATEGY", "6:mine")
    assert compare(layer(x), expected).passed and compare(layer(x[0]), expected[0]).passed
    assert seen == [(6, 16, 128)]


class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp(-20, 20)


class Spelled(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


def narrowed(dtype):
    linear = nn.Linear(64, 16)
    linear.weight = nn.Parameter(linear.weight.to(dtype), requires_grad=False)
    return linear


def test_from_linear_refuses_what_it_would_misread():
    hooked = nn.Linear(64, 16)
    hooked.register_forward_hook(lambda module, x, y: y * 2)
    for linear in (narrowed(torch.float8_e4m3fn), narrowed(torch.int8), Scaled(64, 16), hooked):
        with pytest.raises(InputError, match=r"expected a plain torch\.nn.Linear, but"):
            MXFP4Linear.from_linear(linear)
    assert MXFP4Linear.from_linear(Spelled(64, 16)).out_features == 16


BYTES = torch.zeros(4, 32, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MXFP4Linear(0, 4), "in_features: expected a positive integer, got 0"),
        (lambda: MXFP4Linear(64, 4)(torch.zeros(65)), r"x: expected shape \[..., 64\], got \[65\]"),
        (lambda: MXFP4Linear.from_linear(nn.ReLU()), "linear: expected a torch.nn.Linear"),
        (
            lambda: MXFP4Linear.from_packed(BYTES.view(2, 2, 32), BYTES[:, :2].view(2, 2, 2)),
            "expected one",
        ),
        (lambda: MXFP4Linear.from_packed(BYTES, BYTES), r"scales: expected shape \[4, 2\]"),
        (lambda: MXFP4Linear.from_packed(BYTES, BYTES[:, :2], torch.zeros(3)), "bias: expected"),
        (lambda: MXFP4Linear.from_packed(BYTES, BYTES[:, :2], in_features=5), "expected 33 to 64"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
