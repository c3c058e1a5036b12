"""Checkpoints that the real Quark and compressed-tensors write, and ways to alter or open them."""

import json
import re
import shutil
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models.tiny import TOKENS, logits, modes, tiny, transformers


@contextmanager
def tensors_of(folder):
    tensors = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}
    yield tensors
    save_file(tensors, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")


@contextmanager
def config_of(folder, key="quantization_config"):
    config = json.loads((folder / "config.json").read_text())
    yield config.setdefault(key, {}) if key else config
    (folder / "config.json").write_text(json.dumps(config))


def opened_without_us(folder, kind=None, **options):
    with config_of(folder, None) as config:
        kind = kind or getattr(transformers, config["architectures"][0])
    model, info = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not info["missing_keys"] and not info["mismatched_keys"] and not modes(model)
    return model


def _library():
    pytest.importorskip("compressed_tensors", reason="needs the models extra")
    from compressed_tensors import compressors, quantization

    return compressors, quantization


def _scales(weight, arguments):
    n, k = weight.shape
    rows = n if arguments.strategy == "tensor" else 1
    rows, columns = arguments.block_structure or (rows, arguments.group_size or k)
    padded = torch.nn.functional.pad(weight.float(), (0, -k % columns, 0, -n % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    extremes = blocks.amin((1, 3)), blocks.amax((1, 3))
    return _library()[1].utils.calculate_qparams(*extremes, arguments)[0]


def write_with_compressed_tensors(folder, scheme, compress=True):
    compressors, quantization = _library()
    model = tiny("llama", torch.bfloat16)
    options = {"config_groups": {scheme: ["Linear"]}, "ignore": ["lm_head", "re:.*o_proj"]}
    quantization.apply_quantization_config(model, quantization.QuantizationConfig(**options))
    for layer in (layer for layer in model.modules() if hasattr(layer, "weight_scale")):
        scales = _scales(layer.weight.data, layer.quantization_scheme.weights)
        layer.weight_scale.data = scales.to(layer.weight_scale.dtype)
    compressor = compressors.ModelCompressor.from_pretrained_model(model)
    if compress:
        compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def pack_files(folder, kind, schemes, **changes):
    """File to file, with compressed-tensors' presets by a pattern of names in the files.

    Returns the model that has the values which the library unpacks again.
    """
    compressors, quantization = _library()
    tiny(kind, torch.bfloat16, **changes).save_pretrained(floats := folder / "floats")
    groups, packed = {}, {}
    for pattern, preset in schemes.items():
        groups[pattern] = scheme = quantization.preset_name_to_scheme(preset, [f"re:{pattern}"])
        layouts = {"MXFP4": "mxfp4-pack-quantized", "MXFP8": "mxfp8-quantized"}
        scheme.format = layouts.get(preset[:5], "float-quantized")
    with tensors_of(floats) as tensors:
        for key, weight in tensors.items():
            name, is_matrix = key.removesuffix(".weight"), weight.ndim == 2 and "weight" in key
            if scheme := next((s for p, s in groups.items() if re.match(p, name) and is_matrix), 0):
                compressor = compressors.BaseCompressor.get_value_from_registry(scheme.format)
                state = {"weight": weight, "weight_scale": _scales(weight, scheme.weights)}
                state = compressor.compress(state, scheme)
                packed |= {f"{name}.{own}": tensor.contiguous() for own, tensor in state.items()}
                tensors[key] = (
                    compressor.decompress(state, scheme)["weight"].bfloat16().contiguous()
                )
            else:
                packed[key] = weight
    save_file(packed, folder / "model.safetensors", {"format": "pt"})
    shutil.copy(floats / "config.json", folder)
    options = {"format": "mixed-precision", "quantization_status": "compressed"}
    with config_of(folder) as config:
        config |= quantization.QuantizationConfig(config_groups=groups, **options).model_dump(
            mode="json"
        )
    return opened_without_us(floats)


def quark():
    return pytest.importorskip("quark.torch", reason="needs the dev extra")


def write_with_quark(folder, kind, scheme, **options):
    """From a model in memory, with the template for its kind. Returns Quark's own logits."""
    quark().utils.llm.preprocess_for_quantization(model := tiny(kind, torch.bfloat16))
    quantizer = quark().ModelQuantizer(quark().LLMTemplate.get(kind).get_config(scheme, **options))
    model = quantizer.freeze(quantizer.quantize_model(model, torch.utils.data.DataLoader(TOKENS)))
    expected = logits(model)
    with torch.no_grad():
        quark().export_safetensors(model, str(folder))
    return expected


def pack_files_with_quark(folder, kind, scheme, template=None, **options):
    """File to file. Returns the model of floats that it started from."""
    tiny(kind, torch.bfloat16).save_pretrained(floats := folder.parent / "floats")
    config = quark().LLMTemplate.get(template or kind).get_config(scheme, **options)
    quark().ModelQuantizer(config).direct_quantize_checkpoint(
        str(floats), str(folder), device="cpu"
    )
    return opened_without_us(floats)
