"""The entry point as vLLM calls it: off, on, and on a vLLM that we do not know."""

import re

import pytest

from mxfp4_mm.vllm.entry import register
from tests.serving.conftest import OPTIONS
from tests.serving.saved import Saved

LOAD = """
import sys
from vllm import envs, plugins
plugins.load_general_plugins()
from vllm.model_executor.layers.quantization import get_quantization_config
names = "quark", "compressed-tensors", "gpt_oss_mxfp4"
owners = {get_quantization_config(name).__module__.split(".")[0] for name in names}
print("found", *owners, "mxfp4_mm" in sys.modules, "VLLM_MXFP4_MM" in envs.compile_factors())
"""
NEWER = """
import importlib.metadata as metadata
metadata.version = lambda name, real=metadata.version: "0.99.0" if name == "vllm" else real(name)
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.quantization.quark.quark import QuarkConfig
"""
MOVED = r"UnsupportedError: .* tested with vLLM 0\.36\.0, .* moved in vLLM 0\.99\.0: .*"


def test_a_value_that_is_neither_on_nor_off_is_refused(monkeypatch):
    monkeypatch.setenv("VLLM_MXFP4_MM", "yes")
    with pytest.raises(ValueError, match="VLLM_MXFP4_MM: expected 0 or 1, got 'yes'"):
        register()


@pytest.mark.slow
def test_without_the_variable_the_package_is_not_even_imported(run):
    assert "found vllm False False" in run("-c", LOAD, VLLM_MXFP4_MM="", VLLM_PLUGINS="mxfp4_mm")


@pytest.mark.slow
def test_with_it_the_configs_and_the_key_of_the_compile_cache_change(run):
    log = run("-c", NEWER + LOAD)
    assert "found mxfp4_mm True True" in log
    assert "was tested with vLLM 0.36.0, and this is 0.99.0" in log


@pytest.mark.slow
def test_it_stops_if_a_method_that_it_overrides_has_moved(run):
    log = run("-c", f"{NEWER}del FusedMoEMethodBase.maybe_roundup_sizes{LOAD}", succeeds=False)
    assert re.search(MOVED + "maybe_roundup_sizes", log)


@pytest.mark.slow
def test_it_stops_if_a_name_that_a_layer_needs_has_moved(run, tmp_path):
    folder = Saved(tmp_path, "llama", "quark", {"": "bf16"}).folder
    options = OPTIONS | {"model": str(folder), "skip_tokenizer_init": True}
    script = f"{NEWER}del QuarkConfig._find_matched_config\nimport vllm\nvllm.LLM(**{options})"
    assert re.search(MOVED + "_find_matched_config", run("-c", script, succeeds=False))
