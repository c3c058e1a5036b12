import copy
import gc
import weakref

import pytest
import torch
from torch import nn

from mxfp4_mm import InputError, MXFP4Weight, convert, load_pretrained
from tests.models.tiny import MODELS, assert_near, logits, modes, round_in_place, tiny

CONVERTED = {"llama": 14, "gpt2": 8, "falcon": 8, "mixtral": 10, "bert": 13, "t5": 14, "opt": 12}
CONVERTED |= {"qwen3_moe": 10, "gpt_oss": 10, "nemotron_h": 7}


@pytest.mark.parametrize("kind", MODELS)
def test_an_architecture_gives_the_result_of_its_rounded_weights(kind):
    model = tiny(kind)
    rounded, report = copy.deepcopy(model), convert(model)
    round_in_place(rounded, report.converted)
    assert_near(logits(model), logits(rounded))
    assert len(report.converted) == CONVERTED.get(kind, len(report.converted))
    assert "it is the output layer" in report.left.values()
    sizes = [sum(p.nbytes for p in each.parameters()) for each in (rounded, model)]
    assert report.bytes_saved == sizes[0] - sizes[1]


class Careless(nn.Module):
    def __init__(self):
        super().__init__()
        names = "plain", "cast", "first", "second", "hooked", "broken", "skipped", "lm_head"
        for name in names:
            setattr(self, name, nn.Linear(32, 32))
        self.second.weight, self.narrow = self.first.weight, nn.Linear(8, 32)
        self.hooked.register_forward_hook(lambda *_: None)
        self.broken.weight.data[0, 0] = torch.nan
        self.attention, self.looped = nn.MultiheadAttention(32, 2), Looped()

    def forward(self, x):
        return x.to(self.cast.weight.dtype)


class Looped(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(32, 32)])

    def forward(self, x):
        return [x @ layer.weight.T for layer in self.layers]


def test_what_is_left_and_why(capsys):
    report = convert(model := Careless(), activations="fp8", skip="skip*")
    reasons = {
        "cast": "Careless reads its weight",
        "first": "tied",
        "second": "tied",
        "hooked": "hooks",
        "broken": "NaN",
        "skipped": "`skip`",
        "lm_head": "output layer",
        "narrow": "fewer than 32",
        "attention.out_proj": "MultiheadAttention reads",
        "looped.layers.0": "Looped reads",
    }
    assert report.converted == ["plain"] and model.plain.activations == "fp8"
    assert report.left.keys() == reasons.keys()
    assert all(reasons[name] in reason for name, reason in report.left.items())
    assert "Left first and 1 more: its weight or its bias is tied." in str(report)
    assert "Converting" in capsys.readouterr().err
    with pytest.raises(InputError, match="'plian' names no linear layer"):
        convert(Careless(), skip=["plian"])


def test_a_second_conversion_lists_the_layers_that_keep_other_activations():
    first = convert(model := tiny("mixtral"), skip="self_attn").converted
    second = convert(model, activations="fp8", skip="layers.0.mlp.experts")
    assert modes(model) == dict.fromkeys(first, "bf16") | dict.fromkeys(second.converted, "fp8")
    assert 'set its `activations` to "fp8"' in second.left[first[1]]
    assert first[0] not in second.left and len(second.converted) == 8


def test_each_old_weight_is_freed_before_the_next_is_converted(monkeypatch):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4)))
    old, alive, real = [weakref.ref(layer.weight) for layer in model], [], MXFP4Weight.from_float
    count = lambda w: alive.append(sum(ref() is not None for ref in old)) or real(w)  # noqa: E731
    monkeypatch.setattr(MXFP4Weight, "from_float", count)
    gc.disable()
    try:
        convert(model, progress=False)
    finally:
        gc.enable()
    assert alive == [4, 3, 2, 1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_it_compiles_with_no_graph_break(kind):
    convert(model := tiny(kind, torch.bfloat16))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(logits(compiled), logits(model))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_on_a_gpu_a_model_is_converted_compiled_saved_and_loaded(kind, tmp_path):
    on_cpu, model = tiny(kind, torch.bfloat16), tiny(kind, torch.bfloat16).cuda()
    assert convert(on_cpu).converted == convert(model).converted
    assert_near(expected := logits(model), logits(on_cpu))
    assert torch.equal(logits(torch.compile(model, fullgraph=True, backend="aot_eager")), expected)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load_pretrained(tmp_path, device_map="cuda")), expected)
