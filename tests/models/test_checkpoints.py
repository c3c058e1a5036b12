"""Saving and loading, with checkpoints that the real libraries write and read."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from mxfp4_mm import InputError, UnsupportedError, convert, load_pretrained
from tests.models.tiny import TOKENS, assert_near, logits, tiny, transformers

NAME = "model.layers.0.mlp.up_proj"
MIXTURES = ["mixtral", "qwen3_moe", "gpt_oss"]


def modes(model):
    return {n: m.activations for n, m in model.named_modules() if hasattr(m, "activations")}


@pytest.mark.parametrize(
    "kind", ["llama", "qwen3", "gpt2", "opt", "falcon", "bert", "t5", *MIXTURES, "nemotron_h"]
)
def test_a_converted_model_saves_and_loads_twice(tmp_path, kind):
    # transformers loads a buffer of Nemotron's in float32, whatever type it was saved in.
    model = tiny(kind, torch.float32 if kind == "nemotron_h" else torch.bfloat16)
    first = convert(model, activations="fp8").converted[0]
    model.get_submodule(first).activations = "mxfp4"
    loaded = model
    for folder in (tmp_path / "one", tmp_path / "two"):
        loaded.save_pretrained(folder, max_shard_size="30KB")
        assert len(list(folder.glob("*.safetensors"))) > 1
        loaded = load_pretrained(folder)
        assert type(loaded) is type(model) and modes(loaded) == modes(model)
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_near(logits(loaded), logits(model))
    assert set(modes(load_pretrained(folder, activations="bf16")).values()) == {"bf16"}


@pytest.fixture
def saved(tmp_path):
    convert(model := tiny("llama"), skip="o_proj")
    model.save_pretrained(tmp_path)
    return model


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_options_reach_transformers(tmp_path, saved, place):
    parts = "model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"
    device_map = dict.fromkeys(parts, "cpu") | {"model.layers.1": place}
    options = {"dtype": torch.float16, "offload_folder": tmp_path / "offload", "use_cache": False}
    model = load_pretrained(tmp_path, device_map=device_map, **options)
    assert model.dtype == torch.float16 and not model.config.use_cache
    assert model.model.layers[1].mlp.up_proj.weight.is_meta == (place == "disk")
    assert_near(logits(model), logits(saved))
    assert model.generate(TOKENS, max_new_tokens=2).shape == (2, 8)


def write_with_compressed_tensors(folder, scheme):
    pytest.importorskip("compressed_tensors", reason="needs the dev extra")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = tiny("llama", torch.bfloat16)
    config = QuantizationConfig(
        config_groups={scheme: ["Linear"]}, ignore=["lm_head", "re:.*o_proj"]
    )
    apply_quantization_config(model, config)
    for layer in (layer for layer in model.modules() if hasattr(layer, "weight_scale")):
        arguments = layer.quantization_scheme.weights
        blocks = layer.weight.data.unflatten(1, (-1, arguments.group_size))
        scales, _ = calculate_qparams(blocks.amin(-1), blocks.amax(-1), arguments)
        layer.weight_scale.data = scales.to(layer.weight_scale.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="60KB")
    compressor.update_config(folder)


@pytest.mark.parametrize(("scheme", "activations"), [("MXFP4A16", "bf16"), ("MXFP4", "mxfp4")])
def test_what_compressed_tensors_writes(tmp_path, scheme, activations):
    write_with_compressed_tensors(tmp_path, scheme)
    model = load_pretrained(tmp_path)
    assert set(modes(model).values()) == {activations} and len(modes(model)) == 12
    assert_near(logits(model), logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)))
    model.save_pretrained(tmp_path / "again")
    assert f"{NAME}.weight" in load_file(tmp_path / "again" / "model.safetensors")
    assert torch.equal(logits(load_pretrained(tmp_path / "again")), logits(model))


@pytest.mark.parametrize(
    ("scheme", "message"),
    [("NVFP4A16", "NVFP4 weights"), ("MXFP4XFP8", "per-group 8-bit float activations; pass")],
)
def test_other_schemes_of_compressed_tensors_are_refused(tmp_path, scheme, message):
    write_with_compressed_tensors(tmp_path, scheme)
    with pytest.raises(UnsupportedError, match=message):
        load_pretrained(tmp_path)


def write_with_quark(folder, scheme):
    quark = pytest.importorskip("quark.torch", reason="needs amd-quark")
    config = quark.LLMTemplate.get("llama").get_config(
        scheme, exclude_layers=["lm_head", "*o_proj"]
    )
    quantizer = quark.ModelQuantizer(config)
    model = quantizer.quantize_model(
        tiny("llama", torch.bfloat16), torch.utils.data.DataLoader(TOKENS)
    )
    expected = logits(model := quantizer.freeze(model))
    with torch.no_grad():
        quark.export_safetensors(model, str(folder))
    return expected


@pytest.mark.slow
def test_what_quark_writes(tmp_path):
    expected = write_with_quark(tmp_path / "weights", "mxfp4_weight_only")
    model = load_pretrained(tmp_path / "weights")
    assert set(modes(model).values()) == {"bf16"} and len(modes(model)) == 12
    assert_near(logits(model), expected)
    write_with_quark(tmp_path / "static", "mxfp4_fp8")
    with pytest.raises(UnsupportedError, match="static per_tensor fp8_e4m3 activations"):
        load_pretrained(tmp_path / "static")
    assert_near(logits(load_pretrained(tmp_path / "static", activations="bf16")), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "activations"),
    [("llama", "bf16"), ("llama", "fp8"), ("gpt2", "bf16"), ("opt", "bf16")],
)
def test_quark_reads_what_we_write(tmp_path, kind, activations):
    pytest.importorskip("quark.torch", reason="needs amd-quark")
    convert(model := tiny(kind, torch.bfloat16), activations=activations)
    model.save_pretrained(tmp_path)
    theirs, info = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    # Quark's FP8 scale is no power of two, so it rounds to other values of the same precision.
    error = (logits(theirs) - logits(model)).norm() / logits(model).norm()
    assert error < (0.02 if activations == "bf16" else 0.06)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"group_size": 32', '"group_size": 64', "a group size of 64"),
        ('"fp4"', '"int4"', "int4 weights"),
        ('"algo_config": null', '"algo_config": [{"name": "rotation", "r4": true}]', "rotations"),
        ('"kv_cache_quant_config": {}', '"kv_cache_quant_config": {"k": 1}', "KV cache"),
        ('"real_quantized"', '"fake_quantized"', "not packed"),
        ('"quant_method": "quark"', '"quant_method": "awq"', "quant_method 'awq'"),
        ('"quantization_config"', '"something_else"', "not an MXFP4 checkpoint"),
        ('"global_quant_config"', '"something_else"', "cannot read the config"),
        ('"lm_head"', f'"lm_head", "{NAME}"', f"{NAME}.weight"),
        ('"lm_head"', '"other"', "lacks lm_head.weight_scale"),
        ("{", "", "cannot read the config"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_named(tmp_path, saved, old, new, message):
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text().replace(old, new))
    with pytest.raises((InputError, UnsupportedError), match=message):
        load_pretrained(tmp_path)


def test_rotations_of_compressed_tensors_count_only_at_run_time(tmp_path):
    write_with_compressed_tensors(tmp_path, "MXFP4A16")
    config = json.loads((tmp_path / "config.json").read_text())

    def load(location):
        group = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": location}]}
        config["quantization_config"]["transform_config"] = {"config_groups": {"u": group}}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return load_pretrained(tmp_path)

    assert len(modes(load("weight_input"))) == 12
    with pytest.raises(UnsupportedError, match="rotations at run time"):
        load("input")


@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        (f"{NAME}.weight_scale", None, f"incomplete: it lacks {NAME}.weight_scale"),
        ("model.norm.weight", None, "it lacks model.norm.weight"),
        (f"{NAME}.weight", lambda t: t[:-1], f"damaged: {NAME}"),
        ("model.norm.weight", lambda t: t[:1], "damaged: model.norm.weight"),
        (f"{NAME}.weight_scale", lambda t: t.float(), f"damaged: {NAME}"),
        (f"{NAME}.weight_scale", lambda t: t.fill_(255), "NaN scales"),
    ],
)
def test_a_damaged_checkpoint_is_named(tmp_path, saved, key, spoil, message):
    tensors = load_file(path := tmp_path / "model.safetensors")
    tensor = tensors.pop(key).clone()
    save_file(tensors | ({key: spoil(tensor)} if spoil else {}), tmp_path / "new", {"format": "pt"})
    (tmp_path / "new").replace(path)
    with pytest.raises(InputError, match=message):
        load_pretrained(tmp_path)


def test_a_file_that_is_cut_short_or_gone(tmp_path, saved):
    path = tmp_path / "model.safetensors"
    for spoil in (lambda: path.write_bytes(path.read_bytes()[:-100]), path.unlink):
        spoil()
        with pytest.raises(InputError, match="damaged or incomplete"):
            load_pretrained(tmp_path)
