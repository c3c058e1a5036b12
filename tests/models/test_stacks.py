"""Stacked experts: which are converted, and how checkpoints hold them."""

import copy
import pickle
import weakref

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from mxfp4_mm import (
    InputError,
    MXFP4Experts,
    Swiglu,
    UnsupportedError,
    convert,
    load_pretrained,
    quantize,
)
from tests.models.folders import config_of, opened_without_us, tensors_of
from tests.models.tiny import (
    assert_near,
    assert_same,
    logits,
    modes,
    round_in_place,
    tiny,
    transformers,
)

NAME = "model.layers.0.mlp.experts"
_OTHERS = "model.embed_tokens", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head"
FIRST_ON_DISK = dict.fromkeys(_OTHERS, "cpu") | {"model.layers.0": "disk"}


def test_known_gates_become_kernels_with_the_models_own_numbers():
    for kind, gate in (("mixtral", Swiglu()), ("gpt_oss", Swiglu(1.702, 2.5, 1, True))):
        (model := tiny(kind)).get_submodule(NAME).limit = 2.5  # which Mixtral ignores
        convert(model)
        assert model.get_submodule(NAME).act_fn == gate


def test_another_gate_stays_the_models_own(tmp_path):
    model = tiny("mixtral", hidden_act="relu")
    floats = weakref.ref(model.get_submodule(NAME).down_proj)
    rounded, report = copy.deepcopy(model), convert(model)
    round_in_place(rounded, report.converted)
    assert NAME in report.converted and floats() is None
    model.save_pretrained(tmp_path)
    for each in (model, pickle.loads(pickle.dumps(model)), load_pretrained(tmp_path)):
        assert_near(logits(each), logits(rounded))


def test_experts_that_do_anything_more_are_left():
    usual = tiny("mixtral").get_submodule(NAME)
    plain = type(usual).forward

    def variant(forward=plain):
        module = copy.deepcopy(usual)
        module.__class__ = type("Experts", (type(usual),), {"forward": forward})
        return module

    def with_spare_expert(self, x, index, weights):
        spare = index == 2
        own = plain(self, x, index.clamp(max=1), weights * ~spare)
        return own + x * (weights * spare).sum(1, keepdim=True)

    class Block(nn.Module):
        def forward(self, x):
            return x @ self.read.down_proj[0]

    model = Block()
    cases = {
        "plain": (variant(), None),
        "scaled": (variant(lambda self, x, i, w: 1.001 * plain(self, x, i, w)), "not a plain"),
        "clamped": (variant(lambda self, x, i, w: plain(self, x.clamp(max=900), i, w)), "not a"),
        "dense": (variant(lambda self, x: x), "not a plain"),
        "spare": (variant(with_spare_expert), "not a plain"),
        "normed": (variant(), "holds other tensors"),
        "hooked": (variant(), "hooks"),
        "broken": (variant(), "NaN"),
        "read": (variant(), "Block reads its down_proj"),
        "skipped": (variant(), "`skip`"),
        "ragged": (tiny("mixtral", intermediate_size=40).get_submodule(NAME), "multiples of 32"),
    }
    for name, (module, _) in cases.items():
        setattr(model, name, module)
    model.normed.norm = nn.LayerNorm(64)
    model.hooked.register_forward_hook(lambda *_: None)
    model.broken.down_proj.data[1, 0, 0] = torch.inf
    report = convert(model, skip="skipped")
    assert report.converted == ["plain"] and isinstance(model.plain, MXFP4Experts)
    assert all(cases[name][1] in report.left[name] for name in [*cases][1:])


def write_as_gpt_oss(folder, **options):
    """A folder in the published model's layout, with its `quantization_config`."""
    model = tiny("gpt_oss", torch.bfloat16)
    state = model.state_dict()
    for key in [key for key in state if key.endswith("_proj")]:
        codes, scales = quantize(state.pop(key).mT.contiguous())
        state |= {f"{key}_blocks": codes.view(*scales.shape, 16), f"{key}_scales": scales}
    excluded = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": [*excluded, "lm_head"]}
    model.config.quantization_config = config
    model.save_pretrained(folder, state_dict=state, **options)


def dequantized(folder):
    return opened_without_us(folder, quantization_config=transformers.Mxfp4Config(dequantize=True))


@pytest.mark.parametrize("shard", ["1GB", "20KB"])
def test_gpt_oss_loads_packed_and_agrees_with_transformers(tmp_path, shard):
    write_as_gpt_oss(tmp_path, max_shard_size=shard)
    model, theirs = load_pretrained(tmp_path), dequantized(tmp_path)
    assert modes(model) == {NAME: "bf16", NAME.replace("0", "1"): "bf16"}
    up, down = model.get_submodule(NAME).mxfp4_weights
    assert torch.equal(up.dequantize().mT, theirs.get_submodule(NAME).gate_up_proj.float())
    assert torch.equal(down.dequantize().mT, theirs.get_submodule(NAME).down_proj.float())
    assert_near(logits(model), logits(theirs))
    assert set(modes(load_pretrained(tmp_path, activations="fp8")).values()) == {"fp8"}


def test_gpt_oss_is_saved_in_its_own_format_while_that_can_hold_it(tmp_path):
    write_as_gpt_oss(tmp_path / "published")
    convert(model := tiny("gpt_oss", torch.bfloat16), skip="self_attn")
    for each in (model, loaded := load_pretrained(tmp_path / "published")):
        each.save_pretrained(tmp_path / "ours")
        files = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "published"))
        torch.testing.assert_close(*files, rtol=0, atol=0)
        assert_near(logits(dequantized(tmp_path / "ours")), logits(model))
    convert(loaded)
    loaded.save_pretrained(tmp_path / "ours")
    assert torch.equal(logits(load_pretrained(tmp_path / "ours")), logits(loaded))


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("skip", ["experts", "layers.0.mlp.experts"])
def test_experts_that_were_left_load_as_floats(tmp_path, kind, skip):
    convert(model := tiny(kind), skip=skip)
    model.save_pretrained(tmp_path)
    loaded = load_pretrained(tmp_path)
    assert modes(loaded) == modes(model) and NAME not in modes(loaded)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("skip", ["self_attn", None])  # gpt-oss's format, and Quark's
def test_experts_are_cast_and_offloaded_and_saved_from_there(tmp_path, skip):
    convert(model := tiny("gpt_oss"), skip=skip)
    model.save_pretrained(tmp_path)
    options = {"dtype": torch.float16, "offload_folder": tmp_path / "offload"}
    loaded = load_pretrained(tmp_path, device_map=FIRST_ON_DISK, **options)
    assert loaded.get_submodule(NAME).down_proj.is_meta
    assert loaded.model.layers[1].mlp.experts.down_proj_bias.dtype is torch.float16
    assert_near(logits(loaded), logits(model))
    with pytest.warns(UserWarning, match="offloaded"):
        loaded.save_pretrained(tmp_path / "again")
    assert_near(logits(load_pretrained(tmp_path / "again")), logits(model))


def test_offloaded_floats_are_left_and_saved_beside_packed_experts(tmp_path):
    tiny("gpt_oss").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=FIRST_ON_DISK, offload_folder=tmp_path / "offload"
    )
    assert convert(model).left[NAME] == "its weight is offloaded"
    with pytest.warns(UserWarning, match="offloaded"):
        model.save_pretrained(tmp_path / "again")
    assert_near(logits(load_pretrained(tmp_path / "again")), logits(model))


def test_gpt_oss_with_gate_and_up_apart_as_llm_compressor_writes_them(tmp_path):
    convert(model := tiny("gpt_oss"))
    model.save_pretrained(tmp_path)
    with tensors_of(tmp_path) as tensors:
        for key in [key for key in tensors if "gate_up_proj" in key]:
            rows = tensors.pop(key)
            for own, half in (("gate_proj", rows[::2]), ("up_proj", rows[1::2])):
                tensors[key.replace("gate_up_proj", own)] = half.contiguous()
    assert_same(load_pretrained(tmp_path), model)


def test_whole_stacks_under_the_names_of_linear_layers(tmp_path):
    convert(model := tiny("gpt_oss"))
    model.save_pretrained(tmp_path)
    with tensors_of(tmp_path) as tensors:
        for key in [key for key in tensors if "experts.0." in key]:
            experts = [tensors.pop(key.replace("experts.0", f"experts.{e}")) for e in range(4)]
            tensors[key.replace("experts.0", "experts")] = torch.stack(experts)
    assert_same(load_pretrained(tmp_path), model)


def renamed(key, new):
    return lambda tensors: tensors.update({f"{NAME}.{new}": tensors.pop(f"{NAME}.{key}")})


def changed(key, change):
    return lambda tensors: tensors.update({f"{NAME}.{key}": change(tensors[f"{NAME}.{key}"])})


def added(key):
    return lambda tensors: tensors.update({f"{NAME}.{key}": torch.ones(96)})


def without(key):
    return lambda tensors: tensors.pop(f"{NAME}.{key}")


@pytest.mark.parametrize(
    ("kind", "spoil", "message"),
    [
        ("gpt_oss", without("down_proj_scales"), f"lacks {NAME}.down_proj_scales"),
        ("gpt_oss", without("gate_up_proj_blocks"), f"lacks {NAME}.gate_up_proj_blocks"),
        ("gpt_oss", without("down_proj_bias"), f"lacks {NAME}.down_proj_bias"),
        ("gpt_oss", changed("down_proj_blocks", lambda t: t[:-1]), f"{NAME}.down_proj_blocks sh"),
        ("gpt_oss", changed("down_proj_scales", lambda t: t.float()), "scales should be bytes"),
        ("gpt_oss", changed("down_proj_scales", lambda t: t.fill_(255)), f"{NAME} has NaN scales"),
        ("mixtral", without("1.up_proj.weight_scale"), f"lacks {NAME}.1.up_proj.weight_scale"),
        ("mixtral", renamed("0.up_proj.weight", "2.up_proj.weight"), f"lacks {NAME}.0.up_proj"),
        ("mixtral", added("0.up_proj.bias"), "0.up_proj.bias, which its config does not account"),
        ("mixtral", changed("1.gate_proj.weight", lambda t: t[1:]), "1.gate_proj.weight should"),
    ],
)
def test_damaged_experts_are_named(tmp_path, kind, spoil, message):
    convert(model := tiny(kind), skip="self_attn", progress=False)
    model.save_pretrained(tmp_path)
    with tensors_of(tmp_path) as tensors:
        spoil(tensors)
    with pytest.raises(InputError, match=message):
        load_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("excluded", "error", "message"),
    [("*.down_proj", UnsupportedError, "not all quantized alike"), ("*", InputError, "excludes")],
)
def test_a_config_that_disagrees_with_the_experts_is_refused(tmp_path, excluded, error, message):
    convert(model := tiny("mixtral"), skip="self_attn")
    model.save_pretrained(tmp_path)
    with config_of(tmp_path) as config:
        config["exclude"].append(excluded)
    with pytest.raises(error, match=message):
        load_pretrained(tmp_path)
