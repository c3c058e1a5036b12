"""`mxfp4-mm convert`."""

import dataclasses
import warnings
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from mxfp4_mm.cli.common import JsonOption, print_json, progress
from mxfp4_mm.cli.output import say
from mxfp4_mm.errors import InputError, describe_error
from mxfp4_mm.models.folders import draft_of
from mxfp4_mm.models.loading import MXFP4Config, open_model, read_config
from mxfp4_mm.models.perplexity import perplexity, windows
from mxfp4_mm.support.files import read_text, require_writable


def _preprocessors(source: str, config: Any) -> dict[str, Any]:
    """The tokenizer, and what prepares the model's other inputs if it has any."""
    from transformers import PROCESSOR_MAPPING, AutoProcessor, AutoTokenizer

    kinds, found = {"tokenizer": AutoTokenizer}, {}
    if type(config) in PROCESSOR_MAPPING:
        kinds["processor"] = AutoProcessor
    for name, kind in kinds.items():
        try:
            loaded = kind.from_pretrained(source)
            if name == "tokenizer" and len(loaded) <= len(loaded.all_special_ids):
                raise InputError("the model has no vocabulary")  # transformers made up a blank one
            found[name] = loaded
        except (OSError, ValueError, ImportError) as error:
            warnings.warn(f"no {name} will be saved: {describe_error(error)}", stacklevel=1)
    return found


def _pieces(text: Path, tokenizer: Any, config: Any) -> list[torch.Tensor]:
    names = config.architectures or ["ForCausalLM"]
    is_causal = names[0].endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
    if config.is_encoder_decoder or not is_causal:
        raise InputError(f"--text: {names[0]} does not predict the next token of a text")
    if tokenizer is None:
        raise InputError("--text: the model has no tokenizer to read it with")
    tokens = tokenizer(read_text(text, "the text"), return_tensors="pt", verbose=False).input_ids
    if not (pieces := windows(tokens, config)):
        raise InputError(f"--text: {text} is too short, with fewer than two tokens")
    return pieces


def convert(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A transformers model: its name or its folder.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to save it in.")
    ],
    activations: Annotated[
        str, typer.Option(metavar="bf16|fp16|fp8|mxfp4", help="What the layers round x to.")
    ] = "bf16",
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A part of the names of layers to leave. Repeatable."),
    ] = None,
    format: Annotated[
        str, typer.Option(metavar="quark|compressed-tensors", help="More tools open the second.")
    ] = "quark",
    text: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Print the perplexity on this text, before and after."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Round a model's weights to MXFP4, and save it with its tokenizer."""
    asked = MXFP4Config(activations, skip, format)
    if output.exists() and Path(model).exists() and output.samefile(model):
        raise InputError(
            f"--output: {output} is the model's own folder, whose floats would be lost"
        )
    config = read_config(model, {})
    if getattr(config, "quantization_config", None):
        raise InputError(f"{model} is quantized already; convert the model that it was made from")
    preprocessors = _preprocessors(model, config)
    pieces = _pieces(text, preprocessors.get("tokenizer"), config) if text else []
    require_writable(output / "config.json")
    place = {"device_map": "auto"} if torch.cuda.is_available() else {}

    converted = open_model(model, config, quantization_config=asked, **place)
    if not (done := converted.hf_quantizer.conversion).converted:
        raise InputError(f"no layer of {model} was converted, so nothing was saved.\n{done}")
    with draft_of(output) as draft:
        for each in (converted, *preprocessors.values()):
            each.save_pretrained(draft)
    lines, report = [str(done), f"Saved in {output}."], dataclasses.asdict(done)
    if pieces:
        after = perplexity(converted, progress(pieces, "Perplexity after"))
        del converted
        floats = open_model(model, config, **place)
        before = perplexity(floats, progress(pieces, "Perplexity before"))
        count = sum(piece.numel() for piece in pieces)
        lines.append(f"Perplexity over {count:,} tokens: {before:.2f} before, {after:.2f} after.")
        report["perplexity"] = {"tokens": count, "before": before, "after": after}
    if as_json:
        print_json(report)
    else:
        say("\n".join(lines))
