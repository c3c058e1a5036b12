"""Opening checkpoints that the real libraries write, and refusing those that we cannot run."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from mxfp4_mm import InputError, UnsupportedError, convert, load_pretrained
from tests.models.folders import (
    config_of,
    opened_without_us,
    pack_files,
    pack_files_with_quark,
    tensors_of,
    write_with_compressed_tensors,
    write_with_quark,
)
from tests.models.tiny import (
    TOKENS,
    assert_near,
    assert_same,
    logits,
    modes,
    round_in_place,
    tiny,
    transformers,
)

NAME = "model.layers.0.mlp.up_proj"
slow = pytest.mark.slow


def assert_has_values_of(model, floats):
    torch.testing.assert_close(model.dequantize().state_dict(), floats.state_dict(), rtol=0, atol=0)


@pytest.fixture
def saved(tmp_path):
    convert(model := tiny("llama"), skip="o_proj", progress=False)
    model.save_pretrained(tmp_path)
    return model


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_options_reach_transformers(tmp_path, saved, place):
    parts = "model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"
    device_map = dict.fromkeys(parts, "cpu") | {"model.layers.1": place}
    model = load_pretrained(tmp_path, device_map=device_map, dtype=torch.float16, use_cache=False)
    assert model.dtype == torch.float16 and not model.config.use_cache
    assert model.model.layers[1].mlp.up_proj.weight.is_meta == (place == "disk")
    assert_near(logits(model), logits(saved))
    assert model.generate(TOKENS, max_new_tokens=2).shape == (2, 8)


@pytest.mark.parametrize(("scheme", "activations"), [("MXFP4A16", "bf16"), ("MXFP4", "mxfp4")])
def test_what_compressed_tensors_writes(tmp_path, scheme, activations):
    write_with_compressed_tensors(tmp_path, scheme)
    model = load_pretrained(tmp_path)
    assert set(modes(model).values()) == {activations} and len(modes(model)) == 12
    assert_near(logits(model), logits(opened_without_us(tmp_path)))
    model.save_pretrained(tmp_path / "again")
    assert f"{NAME}.weight" in load_file(tmp_path / "again" / "model.safetensors")
    assert_same(load_pretrained(tmp_path / "again"), model)


@pytest.mark.parametrize(
    ("preset", "changes", "outcome"),
    [
        ("FP8_DYNAMIC", {}, "fp8"),
        ("FP8_DYNAMIC", {"dynamic": False}, "static per-token 8-bit float"),
        ("FP8_DYNAMIC", {"symmetric": False}, "dynamic per-token 8-bit float"),
        ("FP8", {}, "static per-tensor 8-bit float"),
        ("MXFP4XFP8", {}, "dynamic per-group 8-bit float"),
        ("W8A8", {}, "dynamic per-token 8-bit int"),
        ("MXFP4", {"group_size": 64}, "dynamic per-group 4-bit float"),
    ],
)
def test_activations_of_compressed_tensors(tmp_path, preset, changes, outcome):
    pack_files(tmp_path, "llama", {".*up_proj": "MXFP4A16"})
    from compressed_tensors.quantization import preset_name_to_scheme

    inputs = preset_name_to_scheme(preset, []).input_activations.model_dump(mode="json")
    with config_of(tmp_path) as config:
        config["config_groups"][".*up_proj"]["input_activations"] = inputs | changes
    if outcome == "fp8":
        assert modes(load_pretrained(tmp_path))[NAME] == "fp8"
    else:
        with pytest.raises(UnsupportedError, match=f"{outcome} activations; pass"):
            load_pretrained(tmp_path)
    assert modes(load_pretrained(tmp_path, activations="mxfp4"))[NAME] == "mxfp4"


QUARK_MX = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
QUARK_MX |= {"is_dynamic": True, "scale_calculation_mode": "even", "round_method": "half_even"}
QUARK_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "is_dynamic": True}


@pytest.mark.parametrize(
    ("inputs", "outcome"),
    [
        (QUARK_MX, "mxfp4"),
        ([QUARK_MX], "mxfp4"),
        (QUARK_FP8, "fp8"),
        (QUARK_MX | {"scale_calculation_mode": "floor"}, "rounded by the rule 'floor'"),
        (QUARK_MX | {"round_method": "floor"}, "rounded by the rule 'floor'"),
        (QUARK_MX | {"is_dynamic": False}, "static per_group fp4"),
        (QUARK_MX | {"group_size": 16}, "dynamic per_group fp4"),
        (QUARK_MX | {"scale_format": "e4m3"}, "dynamic per_group fp4"),
        (QUARK_MX | {"dtype": "fp6_e2m3"}, "dynamic per_group fp6_e2m3"),
        ([QUARK_MX, QUARK_FP8], "dynamic per_group fp4"),
        (QUARK_FP8 | {"is_dynamic": False}, "static per_channel fp8_e4m3"),
        (QUARK_FP8 | {"qscheme": "per_tensor"}, "dynamic per_tensor fp8_e4m3"),
        (QUARK_FP8 | {"dtype": "fp8_e5m2"}, "dynamic per_channel fp8_e5m2"),
    ],
)
def test_activations_of_quark(tmp_path, saved, inputs, outcome):
    with config_of(tmp_path) as config:
        config["global_quant_config"]["input_tensors"] = inputs
    if outcome in ("fp8", "mxfp4"):
        assert set(modes(load_pretrained(tmp_path)).values()) == {outcome}
    else:
        with pytest.raises(UnsupportedError, match=outcome):
            load_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("kind", "pattern", "count"),
    [
        ("qwen3", ".*proj", 14),  # no file holds its tied head
        ("gpt_neox", "embed_out|.*dense", 7),
        ("gemma3", r"language_model\.model.*proj", 14),
        ("mixtral", r".*block_sparse_moe\.experts", 2),
        ("nomic_bert", ".*Wqkv", 6),
        pytest.param("qwen3_moe", ".*experts", 2, marks=slow),
        pytest.param("qwen2_5_vl", r"model\.layers.*proj", 14, marks=slow),
        pytest.param("kimi_k25", "language_model.*experts|.*wqkv", 7, marks=slow),
        pytest.param("minimax_m3_vl", r"language_model.*(experts|mlp\.\w+_proj)", 5, marks=slow),
        pytest.param("deepseek_v4", r"head|.*ffn\..*w\d|.*wq_[ab]", 13, marks=slow),
    ],
)
def test_a_config_that_names_layers_as_the_files_do(tmp_path, kind, pattern, count):
    floats = pack_files(tmp_path, kind, {pattern: "MXFP4A16"})
    model = load_pretrained(tmp_path)
    assert len(modes(model)) == count
    assert_near(logits(model), logits(floats))
    assert_has_values_of(model, floats)


@pytest.mark.parametrize(
    "target",
    [
        "language_model.model.layers.0.mlp.up_proj",
        "model.language_model.layers.0.mlp.up_proj",
        r"re:language_model\.model\.layers\.0.*up_proj",
        r"re:.*layers\.0\.mlp\.gate_up_proj",  # as vLLM calls it
    ],
)
def test_a_rule_for_one_layer_counts_under_any_of_its_names(tmp_path, target):
    pack_files(tmp_path, "gemma3", {"none": "MXFP4", "language.*up_proj": "MXFP4A16"})
    with config_of(tmp_path) as config:
        own, usual = config["config_groups"].values()
        own["targets"], usual["targets"] = [target], ["Linear"]
    assert [*modes(load_pretrained(tmp_path)).values()] == ["mxfp4", "bf16"]


@slow
@pytest.mark.parametrize(
    "kind", ["qwen3", "gemma3", "mixtral", "kimi_k25", "minimax_m3_vl", "deepseek_v4"]
)
def test_what_quark_packs_from_file_to_file(tmp_path, kind):
    floats = pack_files_with_quark(folder := tmp_path / "packed", kind, "mxfp4")
    assert set(modes(load_pretrained(folder)).values()) == {"mxfp4"}
    model = load_pretrained(folder, activations="bf16")
    round_in_place(floats, modes(model))
    assert_has_values_of(model, floats)


@slow
@pytest.mark.parametrize(
    ("kind", "count"), [("llama", 14), ("mixtral", 10), ("qwen3_moe", 10), ("gpt_oss", 10)]
)
def test_what_quark_exports(tmp_path, kind, count):
    expected = write_with_quark(tmp_path, kind, "mxfp4_weight_only")
    model = load_pretrained(tmp_path)
    assert [*modes(model).values()] == ["bf16"] * count
    assert_near(logits(model), expected)
    with config_of(tmp_path) as theirs:  # which has the routers, for one
        assert {*theirs["exclude"]} <= {*model.config.quantization_config["exclude"]}


@slow
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_quarks_static_activations_and_kv_cache(tmp_path, kind):
    expected = write_with_quark(tmp_path / "plain", kind, "mxfp4_weight_only")
    write_with_quark(tmp_path, kind, "mxfp4_fp8", kv_cache_scheme="fp8", attention_scheme="fp8")
    with pytest.raises(UnsupportedError, match="static per_tensor fp8_e4m3 activations"):
        load_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="KV cache is not quantized"):
        assert_near(logits(load_pretrained(tmp_path, activations="bf16")), expected)


@slow
@pytest.mark.parametrize("scheme", ["fp8", "ptpc_fp8"])
def test_quarks_fp8_attention_beside_mxfp4_experts(tmp_path, scheme):
    options = {"layer_config": {"*self_attn*": scheme}}
    write_with_quark(tmp_path, "qwen3_moe", "mxfp4_weight_only", **options)
    with pytest.warns(UserWarning, match="FP8 weights were expanded"):
        model = load_pretrained(tmp_path, dtype=torch.float32)
    files, name = load_file(tmp_path / "model.safetensors"), "model.layers.1.self_attn.q_proj"
    values = files[f"{name}.weight"].float() * files[f"{name}.weight_scale"].float().view(-1, 1)
    assert torch.equal(model.get_submodule(name).weight, values) and len(modes(model)) == 2


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8"])
def test_fp8_layers_are_expanded_and_the_user_is_told_once(tmp_path, preset):
    schemes = {r".*\.0\.block_sparse_moe\.experts": "MXFP4A16", ".*(experts|proj)": preset}
    floats = pack_files(tmp_path, "mixtral", schemes, hidden_size=192)  # a block and a half
    with tensors_of(tmp_path) as tensors:
        tensors["model.layers.0.self_attn.k_scale"] = torch.ones(1)
    with pytest.warns(UserWarning) as told:
        model = load_pretrained(tmp_path)
    (message,) = (str(each.message) for each in told)
    assert "KV cache" in message and re.search("FP8 weights were expanded.* and 13 more", message)
    assert [*modes(model)] == ["model.layers.0.mlp.experts"]
    assert_has_values_of(model, floats)


@pytest.mark.parametrize(
    ("spoil", "message"), [(lambda t: t * torch.nan, "NaN"), (lambda t: t.T, "have the shape")]
)
def test_damaged_fp8_scales_are_named(tmp_path, spoil, message):
    pack_files(
        tmp_path,
        "llama",
        {".*o_proj": "MXFP4A16", NAME: "FP8_BLOCK"},
        hidden_size=256,
        intermediate_size=384,
    )
    with tensors_of(tmp_path) as tensors:
        tensors[f"{NAME}.weight_scale"] = spoil(tensors[f"{NAME}.weight_scale"]).contiguous()
    with pytest.raises(InputError, match=f"damaged: {NAME}.* {message}"):
        load_pretrained(tmp_path)


def test_a_packed_head_is_not_tied_again(tmp_path):
    floats = pack_files(tmp_path, "llama", {"lm_head": "MXFP4A16"})
    with config_of(tmp_path, None) as config:
        config["tie_word_embeddings"] = True
    model = load_pretrained(tmp_path)
    assert [*modes(model)] == ["lm_head"]
    assert_near(logits(model), logits(floats))


def test_deepseek_v4s_own_format(tmp_path):
    schemes = {r".*ffn\.experts": "MXFP4A16", r".*(\.attn\.w[a-z_]+|shared_experts.*)$": "MXFP8"}
    pack_files(tmp_path, "deepseek_v4", schemes)
    with tensors_of(tmp_path) as tensors:
        for key in [*tensors]:
            tensor, new = tensors.pop(key), key.removeprefix("model.").replace("_packed", "")
            if key.endswith("weight_scale"):
                tensor = tensor if "ffn.experts" in key else tensor[::32].contiguous()
                tensor, new = (
                    tensor.view(torch.float8_e8m0fnu),
                    new.replace("weight_scale", "scale"),
                )
            tensors[new] = tensor.view(torch.int8) if key.endswith("_packed") else tensor
    with config_of(tmp_path, None) as config:
        own = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [32, 32]}
        config |= {"expert_dtype": "fp4", "quantization_config": own}
    asked = transformers.FineGrainedFP8Config(dequantize=True)
    floats = opened_without_us(tmp_path, quantization_config=asked)
    with pytest.warns(UserWarning, match="FP8 weights were expanded"):
        model = load_pretrained(tmp_path)
    assert modes(model) == {f"model.layers.{n}.mlp.experts": "bf16" for n in (0, 1)}
    assert_near(logits(model), logits(floats))
    assert_has_values_of(model, floats)


def test_mxfp4_weights_that_the_model_reads_are_expanded(tmp_path):
    floats = pack_files(tmp_path, "t5", {r".*\.w[io]": "MXFP4A16"})
    with pytest.warns(UserWarning, match=r"MXFP4 weights were expanded.*\.wo and 1 more"):
        model = load_pretrained(tmp_path)
    assert len(modes(model)) == 2
    assert_has_values_of(model, floats)


@pytest.mark.parametrize(
    ("codes", "scales"),
    [
        (lambda t: t.view(torch.int8), lambda t: t.view(torch.float8_e8m0fnu)),
        (lambda t: t.view(torch.float4_e2m1fn_x2), lambda t: 2.0 ** (t.float() - 127)),
        (lambda t: t.unflatten(1, (-1, 16)), lambda t: 2.0 ** (t.bfloat16() - 127)),
    ],
)
def test_codes_and_scales_of_other_types(tmp_path, codes, scales):
    convert(model := tiny("mixtral"), progress=False)
    model.save_pretrained(tmp_path)
    with tensors_of(tmp_path) as tensors:
        for key in [key for key, tensor in tensors.items() if tensor.dtype is torch.uint8]:
            tensors[key] = (scales if key.endswith("scale") else codes)(tensors[key])
    assert_same(load_pretrained(tmp_path), model)


FORMS = {
    "a regex": lambda c: c.update(exclude=["re:.*o_proj"]),
    "nothing excluded": lambda c: c.update(exclude=None),
    "one algorithm": lambda c: c.update(algo_config={"name": "autosmoothquant"}),
    "one stage": lambda c: (g := c["global_quant_config"]).update(weight=[g["weight"]]),
    "by class": lambda c: c.update(
        layer_type_quant_config={"Linear": c["global_quant_config"]}, global_quant_config=None
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_config(tmp_path, saved, form):
    with config_of(tmp_path) as config:
        FORMS[form](config)
    assert_same(load_pretrained(tmp_path), saved)


def test_the_config_of_auto_round(tmp_path):
    floats = pack_files(tmp_path, "llama", {".*up_proj": "MXFP4A16", ".*o_proj": "MXFP8"})
    own = {NAME: {"act_bits": 16}, ".*o_proj": {"bits": 8}}
    with config_of(tmp_path) as config:
        config.clear()
        config.update(quant_method="auto-round", data_type="mx_fp", extra_config=own)
        config.update(bits=4, act_bits=4, group_size=32)
    with pytest.warns(UserWarning, match="FP8 weights were expanded"):
        model = load_pretrained(tmp_path)
    assert [*modes(model).values()] == ["bf16", "mxfp4"]
    assert_has_values_of(model, floats)


def test_a_frozen_checkpoint_loads_only_if_it_is_packed(tmp_path):
    for compress in (True, False):
        write_with_compressed_tensors(tmp_path / str(compress), "MXFP4A16", compress)
        with config_of(tmp_path / str(compress)) as config:
            config["quantization_status"] = "frozen"
    assert len(modes(load_pretrained(tmp_path / "True"))) == 12
    with pytest.raises(UnsupportedError, match=r"not packed: .* its status is 'frozen'"):
        load_pretrained(tmp_path / "False")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"group_size": 32', '"group_size": 64', "a group size of 64"),
        ('"fp4"', '"int4"', "int4 weights"),
        ('"e8m0"', '"e4m3"', "scales are not E8M0"),
        ('"ch_axis": -1', '"ch_axis": 0', "do not lie along the inputs"),
        ('"output_tensors": null', '"output_tensors": {"dtype": "int8"}', "quantized outputs"),
        ('"algo_config": null', '"algo_config": [{"name": "rotation", "r4": true}]', "rotations"),
        ('"algo_config": null', '"algo_config": {"name": "rotation", "r3": true}', "rotations"),
        ('"real_quantized"', '"fake_quantized"', "not packed"),
        ('"quant_method": "quark"', '"quant_method": "awq"', "quant_method 'awq'"),
        ('"quant_method": "quark"', '"quant_method": "fp8"', "FP8 weights, and no MXFP4"),
        ('"quantization_config"', '"something_else"', "not an MXFP4 checkpoint"),
        ('"global_quant_config"', '"something_else"', "cannot read the config"),
        ('"lm_head"', f'"lm_head", "{NAME}"', f"{NAME}.weight quantized"),
        ('"lm_head"', '"re:(head"', r"bad pattern, 're:\(head'"),
        ("{", "", "cannot read the config"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_named(tmp_path, saved, old, new, message):
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text().replace(old, new))
    with pytest.raises((InputError, UnsupportedError), match=message):
        load_pretrained(tmp_path)


def rotation(location):
    group = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": location}]}
    return {"transform_config": {"config_groups": {"u": group}}}


def test_what_compressed_tensors_can_say_and_we_cannot_run(tmp_path):
    write_with_compressed_tensors(tmp_path, "NVFP4A16")
    with pytest.raises(UnsupportedError, match="NVFP4 weights"):
        load_pretrained(tmp_path)
    write_with_compressed_tensors(tmp_path, "MXFP4A16")
    with config_of(tmp_path) as config:
        config |= rotation("weight_input")  # which is folded into the weights
    assert len(modes(load_pretrained(tmp_path))) == 12
    (group,) = config["config_groups"].values()
    asymmetric = group["weights"] | {"symmetric": False}
    int4 = {"targets": [NAME], "weights": {"type": "int", "num_bits": 4}}
    for change, message in (
        (rotation("input"), "rotations at run time"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity"),
        ({"config_groups": {"0": group | {"weights": asymmetric}}}, "asymmetric"),
        ({"config_groups": {}}, "config_groups are empty"),
        ({"config_groups": {"0": group, "1": int4}}, "4-bit int weights"),
        ({"config_groups": {"0": group | {"output_activations": {"num_bits": 8}}}}, "outputs"),
        ({"config_groups": {"0": group | {"targets": [NAME]}}}, "does not account for"),
    ):
        with config_of(tmp_path, None) as whole:
            whole["quantization_config"] = config | change
        with pytest.raises((InputError, UnsupportedError), match=message):
            load_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        (f"{NAME}.weight_scale", None, f"incomplete: it lacks {NAME}.weight_scale"),
        (f"{NAME}.weight", None, f"incomplete: it lacks {NAME}.weight"),
        ("model.norm.weight", None, "it lacks model.norm.weight"),
        (f"{NAME}.weight", lambda t: t[:-1], f"damaged: {NAME}"),
        (f"{NAME}.weight_scale", lambda t: t[:, :1].clone(), f"damaged: {NAME}"),
        ("model.norm.weight", lambda t: t[:1], "damaged: model.norm.weight"),
        (f"{NAME}.weight_scale", lambda t: t.float(), f"damaged: {NAME}"),
        (f"{NAME}.weight_scale", lambda t: t.fill_(255), "NaN scales"),
        (f"{NAME}.weight_zero_point", lambda _: torch.ones(1), "does not account for"),
        (f"{NAME}.input_rotation", lambda _: torch.ones(1), "does not account for"),
    ],
)
def test_a_damaged_checkpoint_is_named(tmp_path, saved, key, spoil, message):
    with tensors_of(tmp_path) as tensors:
        tensor = tensors.pop(key, None)
        tensors |= {key: spoil(tensor)} if spoil else {}
    with pytest.raises(InputError, match=message):
        load_pretrained(tmp_path)


def test_a_file_that_is_cut_short_or_gone(tmp_path, saved):
    path = tmp_path / "model.safetensors"
    for spoil in (lambda: path.write_bytes(path.read_bytes()[:-100]), path.unlink):
        spoil()
        with pytest.raises(InputError, match="damaged or incomplete"):
            load_pretrained(tmp_path)
    for index in ({}, {"metadata": {}, "weight_map": {}}):
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        with pytest.raises(InputError, match=r"index .* is empty"):
            load_pretrained(tmp_path)


def test_weights_in_a_pickle(tmp_path, saved):
    (tmp_path / "model.safetensors").unlink()
    torch.save(saved.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same(load_pretrained(tmp_path), saved)


def test_tensor_parallelism_is_refused(tmp_path, saved):
    from transformers.distributed import DistributedConfig

    with pytest.raises(UnsupportedError, match=r"tp_size=2: .*tensor parallelism"):
        load_pretrained(tmp_path, distributed_config=DistributedConfig(tp_size=2))
    saved.config.distributed_config = DistributedConfig(tp_size=2)  # as from_pretrained sets it
    with pytest.raises(UnsupportedError, match="tensor parallelism"):
        type(saved).from_pretrained(tmp_path, config=saved.config)
