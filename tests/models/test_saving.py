"""A save that succeeds loads, here and in the real libraries, or is refused there aloud."""

import resource
import signal
import warnings

import pytest
import torch
from safetensors.torch import load_file

from mxfp4_mm import InputError, convert, load_pretrained
from tests.models.folders import config_of, opened_without_us, quark, tensors_of
from tests.models.tiny import (
    MODELS,
    RENAMED,
    assert_near,
    assert_same,
    logits,
    modes,
    tiny,
    transformers,
)

TENSORS = "compressed-tensors"
QUICK = {"gpt2", "mixtral"}
slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:.*converted unalike")


def kinds(names):
    return [kind if kind in QUICK else pytest.param(kind, marks=slow) for kind in names]


def converted(kind, **options):
    # transformers loads some tensors of these in float32, whatever type they were saved in.
    is_wide = kind in ("nemotron_h", "deepseek_v3", "deepseek_v4", "kimi_k25", "mamba")
    convert(model := tiny(kind, torch.float32 if is_wide else torch.bfloat16), **options)
    return model


@pytest.mark.parametrize("format", ["quark", TENSORS])
@pytest.mark.parametrize("kind", kinds(MODELS | RENAMED))
def test_a_converted_model_saves_and_loads_twice(tmp_path, kind, format):
    loaded = model = converted(kind, activations="fp8", format=format)
    first, *_, last = modes(model)
    for name in (first, last):
        model.get_submodule(name).activations = "mxfp4"
    for folder in (tmp_path / "one", tmp_path / "two"):
        loaded.save_pretrained(folder, max_shard_size="20KB")
        assert len(list(folder.glob("*.safetensors"))) > 1
        assert_same(loaded := load_pretrained(folder, format=format), model)
        with config_of(folder) as config:
            assert config["quant_method"] == format
    assert set(modes(load_pretrained(folder, activations="bf16")).values()) == {"bf16"}


@pytest.mark.parametrize(
    "kind",
    kinds(
        [
            "llama",
            "qwen3",
            "gpt2",
            "opt",
            "gpt_neox",
            "mixtral",
            "qwen3_moe",
            "nemotron_h",
            "qwen2_5_vl",
            "kimi_k25",
            "minimax_m3_vl",
            "deepseek_v4",
            "nomic_bert",
        ]
    ),
)
def test_compressed_tensors_reads_what_we_write(tmp_path, kind):
    pytest.importorskip("compressed_tensors", reason="needs the models extra")
    first = next(name for name in modes(converted(kind)) if "experts" not in name)
    convert(model := tiny(kind, torch.bfloat16), skip=first, format=TENSORS)
    model.save_pretrained(tmp_path)
    assert_near(logits(opened_without_us(tmp_path)), logits(model))


def test_compressed_tensors_finds_each_layers_activations(tmp_path):
    pytest.importorskip("compressed_tensors", reason="needs the models extra")
    model = converted("llama", activations="fp8", skip=["mlp", "o_proj"], format=TENSORS)
    convert(model, activations="mxfp4", skip=["mlp.down_proj", "o_proj"])
    convert(model, skip="o_proj")
    model.save_pretrained(tmp_path)
    names = {None: "bf16", (8, "token", None, True): "fp8", (4, "group", 32, True): "mxfp4"}
    for kind, ours in (type(model), model), (transformers.AutoModel, model.model):
        layers = opened_without_us(tmp_path, kind).named_modules()
        schemes = {n: m.quantization_scheme for n, m in layers if hasattr(m, "quantization_scheme")}
        inputs = {name: scheme.input_activations for name, scheme in schemes.items()}
        assert modes(ours) == {
            n: names[a and (a.num_bits, a.strategy, a.group_size, a.dynamic)]
            for n, a in inputs.items()
        }


@pytest.mark.parametrize("format", ["quark", TENSORS])
def test_what_is_left_is_named_as_in_the_files_too(tmp_path, format):
    converted("gemma3", skip=["vision_tower", "o_proj"], format=format).save_pretrained(tmp_path)
    files = load_file(tmp_path / "model.safetensors")
    layers = {key.rpartition(".")[0] for key in files if "_proj." in key}
    with config_of(tmp_path) as config:
        left = {*config["exclude" if format == "quark" else "ignore"]}
    assert layers - left == {name for name in layers if f"{name}.weight_scale" in files} != layers
    assert "model.language_model.layers.0.self_attn.o_proj" in left


def test_experts_have_their_published_names_for_compressed_tensors(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path / "floats")
    converted("mixtral").save_pretrained(tmp_path / "quark")
    load_pretrained(tmp_path / "quark", format=TENSORS).save_pretrained(tmp_path)
    ours, published = (load_file(f / "model.safetensors") for f in (tmp_path, tmp_path / "floats"))
    assert {key.removesuffix("_packed").removesuffix("_scale") for key in ours} == {*published}


@slow
@pytest.mark.parametrize(
    ("kind", "activations"),
    [("llama", "fp8"), *((k, "bf16") for k in ("llama", "gpt2", "opt", "gemma3", "nomic_bert"))],
)
def test_quark_reads_what_we_write(tmp_path, kind, activations):
    quark()
    (model := converted(kind, activations=activations)).save_pretrained(tmp_path)
    # Quark's FP8 scale is no power of two, so it rounds to other values of the same precision.
    error = (logits(opened_without_us(tmp_path)) - logits(model)).norm() / logits(model).norm()
    assert error < (0.02 if activations == "bf16" else 0.06)


@slow
@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("skip", [None, "layers.1.mlp"])
def test_quark_reads_the_experts_that_we_write(tmp_path, kind, skip):
    (model := converted(kind, skip=skip)).save_pretrained(tmp_path)
    empty = tiny(kind, torch.bfloat16)
    for tensor in empty.parameters():
        tensor.data.zero_()
    assert_near(logits(quark().import_model_from_safetensors(empty, str(tmp_path))), logits(model))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt_oss", {"format": TENSORS}),
        ("nemotron_h", {"format": TENSORS, "skip": "experts"}),
        pytest.param("llama4_text", {"format": TENSORS}, marks=slow),
        pytest.param("mixtral", {}, marks=slow),
        pytest.param("minimax_m3_vl", {"skip": "experts"}, marks=slow),
    ],
)
def test_transformers_stops_where_it_would_make_up_weights(tmp_path, kind, options):
    pytest.importorskip("compressed_tensors" if "format" in options else "quark.torch")
    (model := converted(kind, **options)).save_pretrained(tmp_path)
    with pytest.raises((KeyError, TypeError), match=r"(?i)first call mxfp4_mm\.register_quantizer"):
        type(model).from_pretrained(tmp_path)
    assert_same(load_pretrained(tmp_path), model)


@pytest.mark.parametrize("part", ["model", "model.layers.1", "model.layers.0.mlp"])
def test_the_whole_is_saved_after_a_part_is_converted(tmp_path, part):
    convert((model := tiny("llama")).get_submodule(part), format=TENSORS)
    model.save_pretrained(tmp_path)
    assert_same(load_pretrained(tmp_path), model)
    assert any(key.endswith("weight_packed") for key in load_file(tmp_path / "model.safetensors"))


def test_parts_in_different_formats_are_refused(tmp_path):
    first, second = (model := tiny("llama")).model.layers
    convert(first, format=TENSORS), convert(second, format="quark")
    with pytest.raises(InputError, match="different formats"):
        model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="format: expected one of"):
        convert(model, format="gguf")


def test_fused_layers_that_are_unalike_are_warned_of_and_still_load(tmp_path):
    with pytest.warns(UserWarning, match=r"k_proj, .*q_proj, .*v_proj are converted unalike"):
        model = converted("nomic_bert", skip="v_proj")  # whose files hold the three as one
    with pytest.warns(UserWarning, match="converted unalike"):
        model.save_pretrained(tmp_path)
    assert_same(load_pretrained(tmp_path), model)
    with warnings.catch_warnings(action="error"):
        (model := converted("llama", skip="down_proj")).save_pretrained(tmp_path)
    model.model.layers[1].mlp.up_proj.activations = "fp8"
    with pytest.warns(UserWarning, match=r"gate_proj, .*up_proj are converted unalike"):
        model.save_pretrained(tmp_path)


def test_floats_that_were_changed_since_are_not_rounded(tmp_path):
    converted("gpt2").save_pretrained(tmp_path)
    name = "transformer.h.0.mlp.c_fc"
    with tensors_of(tmp_path) as tensors:
        tensors[f"{name}.weight"][0, 0] = 0.0123
    with pytest.warns(UserWarning, match=name):
        model = load_pretrained(tmp_path)
    assert torch.equal(model.get_submodule(name).weight, tensors[f"{name}.weight"])


def test_a_save_replaces_earlier_weights_and_nothing_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    converted("llama").save_pretrained(tmp_path, variant="other")
    for layers, size in ((1, "1GB"), (3, "20KB"), (2, "30KB"), (1, "1GB")):
        convert(model := tiny("llama", num_hidden_layers=layers))
        model.save_pretrained(tmp_path, max_shard_size=size)
        assert_same(load_pretrained(tmp_path), model)
    names = {"config.json", "generation_config.json", "model.safetensors"}
    assert {p.name for p in tmp_path.iterdir()} == {*names, "notes.txt", "model.other.safetensors"}


def test_a_full_disk_leaves_the_folder_as_it_was(tmp_path):
    converted("llama").save_pretrained(tmp_path)
    before, new = {p: p.read_bytes() for p in tmp_path.iterdir()}, converted("mixtral")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, limits[1]))  # room for the config alone
    try:
        with pytest.raises(OSError, match="as it was"):
            new.save_pretrained(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert {p: p.read_bytes() for p in tmp_path.iterdir()} == before


def test_a_file_that_cannot_be_replaced_leaves_the_folder_as_it_was(tmp_path):
    converted("llama").save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    (tmp_path / "generation_config.json").mkdir()
    with pytest.raises(OSError):
        converted("mixtral").save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()} == before


@slow
def test_a_model_that_is_saved_as_another_type_has_that_types_names(tmp_path):
    if "exaone" not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a transformers that opens EXAONE as Llama")
    config = transformers.AutoConfig.for_model("exaone", **MODELS["llama"])
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    convert(model := transformers.LlamaForCausalLM.from_pretrained(tmp_path))
    model.save_pretrained(tmp_path)
    assert_same(load_pretrained(tmp_path), model)


def test_names_in_memory_can_be_kept(tmp_path):
    model = converted("mixtral", format=TENSORS)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.gate.weight" in load_file(tmp_path / "model.safetensors")
    assert_same(load_pretrained(tmp_path), model)


def test_a_model_of_floats_does_not_keep_the_config_of_a_packed_one(tmp_path):
    (model := converted("llama")).save_pretrained(tmp_path)
    type(model)(model.config).save_pretrained(tmp_path / "floats")
    assert "quantization_config" not in (tmp_path / "floats" / "config.json").read_text()


@slow
def test_fused_scales_that_0_2_0_left_whole(tmp_path):
    (model := converted("minimax_m3_vl", skip="experts")).save_pretrained(tmp_path)
    with tensors_of(tmp_path) as tensors:
        name = "language_model.model.layers.0.mlp"
        halves = [tensors.pop(f"{name}.{own}_proj.weight_scale") for own in ("gate", "up")]
        tensors[f"{name}.gate_up_proj.weight_scale"] = torch.cat(halves)
    assert_same(load_pretrained(tmp_path), model)
