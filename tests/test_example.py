"""The example's layers, with a real model's weights and activations, against the reference."""

import runpy

import pytest
import torch

from mxfp4_mm import MXFP4Linear, pack_weight
from mxfp4_mm.runtime.machine import default_device
from tests.conftest import ROOT
from tests.helpers import assert_right

transformers = pytest.importorskip("transformers", reason="needs the example extra")


@pytest.mark.slow
def test_every_swapped_layer_matches_the_reference():
    example = runpy.run_path(str(ROOT / "examples" / "swap_linear_layers.py"))
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(example["MODEL"])
    except OSError as error:
        pytest.skip(f"cannot download the model: {error}")
    model = model.to(default_device(), torch.bfloat16)
    originals = dict(model.named_modules())
    assert example["swap_linear_layers"](model) == 210

    seen = []
    for name, layer in model.named_modules():
        if isinstance(layer, MXFP4Linear):
            layer.register_forward_hook(lambda _, x, y, name=name: seen.append((name, x[0], y)))
    with torch.no_grad():
        model(torch.arange(1000, 1012, device=default_device())[None])
    assert len(seen) == 210
    for name, x, y in seen:
        assert_right(y, x, *pack_weight(originals[name].weight))
