import json
import re

import pytest
import torch

from mxfp4_mm import convert, load_pretrained
from tests.models.folders import config_of
from tests.models.tiny import assert_same, modes, save_tokenizer, tiny, transformers


@pytest.fixture
def source(tmp_path):
    model = tiny("llama", max_position_embeddings=8, initializer_range=0.2)
    model.save_pretrained(tmp_path / "source")
    save_tokenizer(tmp_path / "source")
    return model


@torch.no_grad()
def perplexity(model, tokens):
    """By transformers' own loss. The two windows predict 7 tokens and 3."""
    losses = [model(piece[None], labels=piece[None]).loss for piece in tokens.split(8)]
    return ((7 * losses[0] + 3 * losses[1]) / 10).exp().item()


def test_it_saves_the_model_and_its_tokenizer_and_measures_both(cli, tmp_path, source):
    tokens, out = torch.arange(20, 32), tmp_path / "new" / "out"
    (text := tmp_path / "text").write_text(" ".join(map(str, tokens.tolist())))
    options = "--activations", "fp8", "--skip", "o_proj", "--skip", "down_proj", "--text", text
    code, printed, log = cli(
        "convert", tmp_path / "source", "-o", out, *options, "--format", "compressed-tensors"
    )
    assert code == 0 and "Converted 10 layers" in printed and "Packing MXFP4 layers: 100%" in log
    before = perplexity(source, tokens)
    convert(source, activations="fp8", skip=["o_proj", "down_proj"])
    assert_same(load_pretrained(out), source)
    figures = re.search(r"12 tokens: (.+) before, (.+) after", printed).groups()
    assert [*map(float, figures)] == pytest.approx([before, perplexity(source, tokens)], rel=0.005)
    assert transformers.AutoTokenizer.from_pretrained(out)("5 6").input_ids == [5, 6]
    with config_of(out) as config:
        assert config["quant_method"] == "compressed-tensors"
    code, _, log = cli("convert", out, "-o", tmp_path / "twice")
    assert code == 2 and "quantized already" in log


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("source -o source", "the model's own folder"),
        ("source -o empty/out", "cannot write"),
        ("source -o out --text empty", "too short"),
        ("source -o out --text absent", "cannot read the text absent"),
        ("source -o out --skip porj", "'porj' names no linear layer"),
        ("source -o out --skip layers", "no layer of source was converted"),
        ("source -o out --format gguf", "format: expected one of"),
        ("source -o out --activations int8", "activations"),
        ("./no/such/folder -o out", "cannot read the config"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(
    cli, tmp_path, monkeypatch, source, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").touch()
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    code, printed, log = cli("convert", *arguments.split())
    assert (code, printed) == (2, "") and message in log
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_a_model_without_a_tokenizer_is_converted_but_not_measured(cli, tmp_path, kind):
    tiny(kind).save_pretrained(tmp_path)
    arguments = "convert", tmp_path, "-o", tmp_path / "out"
    code, _, log = cli(*arguments, "--text", __file__)
    assert code == 2 and "has no tokenizer" in log
    code, printed, log = cli(*arguments, "--json")
    assert code == 0 and "warning: no tokenizer will be saved" in log
    assert [*modes(load_pretrained(tmp_path / "out"))] == json.loads(printed)["converted"] != []
