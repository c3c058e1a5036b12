"""The problems that a model's config poses."""

import pytest

from mxfp4_mm import convert
from mxfp4_mm.models.layers import model_problems
from tests.models.tiny import tiny


@pytest.mark.parametrize("format", ["quark", "compressed-tensors"])
def test_a_checkpoint_is_tuned_for_the_activations_that_it_runs_with(tmp_path, format):
    model = tiny("llama")
    convert(model, activations="mxfp4", skip="mlp", format=format)
    convert(model, activations="fp8", format=format)
    model.save_pretrained(tmp_path)
    for asked, expected in ((None, {"mxfp4", "fp8"}), ("bf16", {"bf16"})):
        problems = model_problems(str(tmp_path), asked, None)
        assert {each.operation.activations for each in problems} == expected
