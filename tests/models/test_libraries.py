"""transformers' own loaders, lm_eval and peft, used as their manuals say."""

import copy
import re
import subprocess
import sys
import weakref

import pytest
import torch

from mxfp4_mm import (
    InputError,
    MXFP4Config,
    MXFP4Linear,
    MXFP4Weight,
    UnsupportedError,
    convert,
    load_pretrained,
    register_quantizer,
)
from tests.conftest import ROOT
from tests.models.folders import opened_without_us, pack_files, tensors_of
from tests.models.test_saving import TENSORS, converted, kinds
from tests.models.tiny import (
    MODELS,
    RENAMED,
    TOKENS,
    assert_near,
    assert_same,
    logits,
    modes,
    round_in_place,
    save_tokenizer,
    tiny,
    transformers,
)

NAME = "model.layers.0.mlp.up_proj"
Auto = transformers.AutoModelForCausalLM


def run_python(code, folder):
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def registered(monkeypatch):
    """Only for this test, since others take transformers by itself as their reference."""
    from mxfp4_mm.models.hooks import take_every_mxfp4_folder

    parser = transformers.quantizers.AutoQuantizationConfig
    monkeypatch.setattr(parser, "from_dict", vars(parser)["from_dict"])
    register_quantizer(), register_quantizer()
    yield
    take_every_mxfp4_folder.cache_clear()


@pytest.fixture
def peft(registered):
    return pytest.importorskip("peft", reason="needs the dev extra")


@pytest.mark.parametrize("kind", kinds(MODELS | RENAMED))
def test_converting_while_loading_gives_what_convert_does(tmp_path, kind):
    (model := tiny(kind)).save_pretrained(tmp_path)
    options = {"activations": "fp8", "skip": [next(iter(modes(converted(kind))))]}
    loaded = type(model).from_pretrained(tmp_path, quantization_config=MXFP4Config(**options))
    assert loaded.hf_quantizer.conversion == convert(model, **options)
    assert_same(loaded, model)
    loaded.save_pretrained(tmp_path / "packed")
    assert_same(load_pretrained(tmp_path / "packed"), model)


def test_only_one_layer_at_a_time_is_held_as_floats(tmp_path, monkeypatch):
    tiny("llama").save_pretrained(tmp_path)
    seen, alive, real = [], [], MXFP4Weight.from_float

    def count(w):
        if not w.is_meta:
            seen.append(weakref.ref(w))
            alive.append(sum(ref() is not None for ref in seen))
        return real(w)

    monkeypatch.setattr(MXFP4Weight, "from_float", count)
    Auto.from_pretrained(tmp_path, quantization_config=MXFP4Config())
    assert alive == [1] * 14


def test_converting_while_loading_offloads_and_leaves_what_is_not_finite(tmp_path):
    (model := tiny("mixtral")).save_pretrained(tmp_path)
    parts = "model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"
    options = {"device_map": dict.fromkeys(parts, "cpu") | {"model.layers.1": "disk"}}
    options |= {"quantization_config": MXFP4Config(), "offload_folder": tmp_path / "offload"}
    convert(model)
    assert torch.equal(logits(Auto.from_pretrained(tmp_path, **options)), logits(model))
    name = "model.layers.0.self_attn.o_proj"
    with tensors_of(tmp_path) as tensors:
        tensors[f"{name}.weight"][0, 0] = torch.inf
    with pytest.warns(UserWarning, match=f"infinity \\({name}\\)"):
        loaded = Auto.from_pretrained(tmp_path, **options)
    assert torch.equal(loaded.get_submodule(name).weight, tensors[f"{name}.weight"])


def test_a_config_given_for_a_packed_folder_sets_its_activations(tmp_path):
    converted("llama").save_pretrained(tmp_path)
    loaded = Auto.from_pretrained(tmp_path, quantization_config=MXFP4Config("fp8"))
    assert [*modes(loaded).values()] == ["fp8"] * 14
    with pytest.raises(InputError, match="quantized already"):
        Auto.from_pretrained(tmp_path, quantization_config=MXFP4Config(skip="mlp"))
    with pytest.raises(InputError, match="activations"):
        MXFP4Config("int8")


@pytest.mark.parametrize("kind", kinds(["llama", "gpt2", "opt", "mixtral", "gpt_oss", "gemma3"]))
def test_dequantize_gives_the_models_own_layers_with_the_rounded_values(tmp_path, kind):
    rounded = copy.deepcopy(model := tiny(kind))
    round_in_place(rounded, convert(model).converted)
    model.save_pretrained(tmp_path / "packed")
    for each in (model, load_pretrained(tmp_path / "packed")):
        assert each.dequantize() is each
        assert [*map(type, each.modules())] == [*map(type, rounded.modules())]
        assert torch.equal(logits(each), logits(rounded))
        each.float().save_pretrained(tmp_path)
        assert_same(opened_without_us(tmp_path), rounded)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("mixtral", {}), ("gpt_oss", {"skip": "self_attn"}), ("gpt_oss", {"format": TENSORS})],
)
def test_from_pretrained_opens_each_format_and_saves_it_again(tmp_path, registered, kind, options):
    (model := converted(kind, **options)).save_pretrained(tmp_path)
    assert_same(loaded := Auto.from_pretrained(tmp_path), model)
    loaded.save_pretrained(tmp_path / "again")
    files = [(f / "model.safetensors").read_bytes() for f in (tmp_path, tmp_path / "again")]
    assert files[0] == files[1]


def test_from_pretrained_adds_or_drops_a_head_but_makes_up_nothing_else(tmp_path, registered):
    (model := converted("llama", skip="o_proj")).save_pretrained(tmp_path)
    assert_same(transformers.AutoModel.from_pretrained(tmp_path), model.model)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert_same(classifier.model, model.model)
    with tensors_of(tmp_path) as tensors:
        del tensors["model.norm.weight"]
    for kind in (Auto, transformers.AutoModelForSequenceClassification):
        with pytest.raises(InputError, match=r"lacks model\.norm\.weight"):
            kind.from_pretrained(tmp_path)


def test_other_folders_are_left_to_their_own_libraries(tmp_path, registered):
    pack_files(tmp_path / "fp8", "llama", {".*proj": "FP8_DYNAMIC"})
    quantizer = opened_without_us(tmp_path / "fp8").hf_quantizer
    assert type(quantizer).__name__ == "CompressedTensorsHfQuantizer"
    assert not hasattr(opened_without_us(tmp_path / "fp8" / "floats"), "hf_quantizer")
    (model := converted("llama", format=TENSORS)).save_pretrained(tmp_path)
    asked = transformers.CompressedTensorsConfig(dequantize=True)
    assert_near(logits(opened_without_us(tmp_path, quantization_config=asked)), logits(model))


def test_pipeline_generates_what_the_model_does(tmp_path, registered):
    (model := converted("llama")).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    pipeline = transformers.pipeline("text-generation", str(tmp_path), device="cpu")
    options = {"max_new_tokens": 4, "do_sample": False}
    (result,) = pipeline("3 4 5 6 7 8", return_tensors=True, **options)
    assert result["generated_token_ids"] == model.generate(TOKENS[:1], **options)[0].tolist()
    assert modes(pipeline.model) == modes(model)


@pytest.mark.slow
def test_lm_eval_takes_a_loaded_model_or_a_folder(tmp_path, request):
    hub = pytest.importorskip("lm_eval.models.huggingface", reason="needs the dev extra")
    from lm_eval.api.instance import Instance

    (model := converted("mixtral")).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    question = [Instance("loglikelihood", {}, ("3 4 5 6 7", " 8"), 0)]
    expected = logits(model).log_softmax(-1)[0, 4, 8].item()
    judges = [hub.HFLM(load_pretrained(tmp_path), tokenizer=str(tmp_path))]
    request.getfixturevalue("registered")
    for judge in (*judges, hub.HFLM(str(tmp_path), device="cpu")):
        assert modes(judge.model) == modes(model)
        assert judge.loglikelihood(question)[0][0] == pytest.approx(expected, abs=0.04)  # of bf16


@pytest.mark.slow
def test_the_readmes_folder_opens_in_a_process_that_knows_nothing_of_us(tmp_path):
    snippet = re.search(
        r"## Real models.*?```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S
    )
    use = """
import sys, transformers
pipeline = transformers.pipeline("text-generation", "smol-mxfp4", device="cpu")
print(pipeline("The capital of France is", max_new_tokens=8, do_sample=False))
assert "mxfp4_mm" not in sys.modules
"""
    run_python(f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{snippet[1]}", tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "smol-mxfp4")
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    model = load_pretrained(tmp_path / "smol-mxfp4").dequantize()
    (tokens,) = model.generate(**prompt, max_new_tokens=4, do_sample=False)
    assert tokenizer.decode(tokens) in run_python(use, tmp_path)


@pytest.mark.slow
def test_a_part_that_is_the_first_thing_converted_is_saved_with_its_whole(tmp_path):
    code = "import mxfp4_mm, tests.models.tiny as t; model = t.tiny('llama'); "
    run_python(
        code + f"mxfp4_mm.convert(model.model.layers); model.save_pretrained({str(tmp_path)!r})",
        ROOT,
    )
    assert len(modes(load_pretrained(tmp_path))) == 14


def with_lora(peft, model, **options):
    torch.manual_seed(1)
    options = {"target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_lora_is_as_on_the_rounded_floats_and_merges_only_into_floats(peft, kind):
    rounded = copy.deepcopy(model := tiny(kind))
    round_in_place(
        rounded, convert(model, skip="h.0.mlp" if kind == "gpt2" else "down_proj").converted
    )
    ours, theirs = with_lora(peft, model), with_lora(peft, rounded)
    assert ours.targeted_module_names == theirs.targeted_module_names
    assert_near(logits(ours), expected := logits(theirs))
    for safe in (False, True):
        with pytest.raises(UnsupportedError, match=r"merging an adapter needs float weights"):
            ours.merge_and_unload(safe_merge=safe)
    ours.dequantize()
    assert_near(logits(ours.merge_and_unload()), expected)


def test_an_adapter_trains_saves_and_loads(tmp_path, peft):
    (model := converted("llama")).save_pretrained(tmp_path / "base")
    adapted = with_lora(peft, Auto.from_pretrained(tmp_path / "base"), init_lora_weights=True)
    optimizer = torch.optim.Adam([p for p in adapted.parameters() if p.requires_grad], 0.01)
    losses = []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(adapted(TOKENS, labels=TOKENS).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.1
    adapted.save_pretrained(folder := tmp_path / "adapter")
    model.load_adapter(str(folder))
    wrapped = peft.PeftModel.from_pretrained(load_pretrained(tmp_path / "base"), folder)
    for each in (model, wrapped, Auto.from_pretrained(folder)):
        assert_near(logits(each), logits(adapted))
        assert (
            type(each.get_submodule(f"{'model.' * (each is wrapped)}{NAME}").base_layer)
            is MXFP4Linear
        )
    with pytest.raises(InputError, match="has an adapter"):
        adapted.get_base_model().save_pretrained(tmp_path / "mixed")


def test_adapters_that_need_float_weights_are_refused(peft):
    for options in ({"use_dora": True}, {"init_lora_weights": "pissa"}):
        with pytest.raises(UnsupportedError, match=f"{next(iter(options))}.* needs float weights"):
            with_lora(peft, converted("llama"), **options)
    with pytest.raises(UnsupportedError, match="LOHA needs float weights"):
        peft.get_peft_model(converted("llama"), peft.LoHaConfig(target_modules="all-linear"))
    with pytest.raises(UnsupportedError, match="stacked experts"):
        with_lora(peft, converted("qwen3_moe"), target_modules=["q_proj", "down_proj"])
    with pytest.warns(UserWarning, match="experts get no adapter"):
        assert len(with_lora(peft, converted("deepseek_v3")).targeted_module_names) == 16


def test_a_custom_module_for_lora_still_counts(peft):
    config = peft.LoraConfig(target_modules=["up_proj"])
    config._register_custom_module({MXFP4Linear: peft.tuners.lora.Linear})
    peft.get_peft_model(model := converted("llama"), config)
    assert type(model.get_submodule(NAME)) is peft.tuners.lora.Linear
