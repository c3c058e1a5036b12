"""`checkpoint_activations`, by which the plug-in reads a layer's entry in a config."""

import pytest

from mxfp4_mm import InputError, UnsupportedError, checkpoint_activations
from mxfp4_mm.models.formats import WRITERS, Contents

# What each format calls the weights, the inputs and the outputs, and what makes inputs static.
FORMATS = {
    "quark": ("weight", "input_tensors", "output_tensors", {"is_dynamic": False}),
    "compressed-tensors": (
        "weights",
        "input_activations",
        "output_activations",
        {"dynamic": False},
    ),
}


def entry(format, activations):
    config = WRITERS[format](Contents({"layer": activations}, [], False))
    return config.get("global_quant_config") or config["config_groups"]["group_0"]


@pytest.mark.parametrize("format", FORMATS)
def test_it_gives_the_activations_of_mxfp4_weights_and_refuses_those_that_we_lack(format):
    for activations in ("bf16", "fp8", "mxfp4"):
        assert checkpoint_activations(entry(format, activations)) == activations
    (weights, inputs, outputs, static), fp8 = FORMATS[format], entry(format, "fp8")
    assert checkpoint_activations(fp8 | {weights: fp8[weights] | {"group_size": 16}}) is None
    with pytest.raises(UnsupportedError, match=r"asks for static .* activations"):
        checkpoint_activations(fp8 | {inputs: fp8[inputs] | static})
    with pytest.raises(UnsupportedError, match="asks for quantized outputs"):
        checkpoint_activations(fp8 | {outputs: fp8[inputs]})
    with pytest.raises(InputError, match="cannot read"):
        checkpoint_activations(fp8 | {weights: "fp4"})
