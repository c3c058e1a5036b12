"""The real vLLM, on what we save."""

import pytest
import torch

from tests.serving.saved import Saved

pytestmark = pytest.mark.slow

QUARK, TENSORS = "quark", "compressed-tensors"
TWO = {"tensor_parallel_size": 2}
APART = TWO | {"enable_expert_parallel": True}
CASES = {
    "dense-quark": ("llama", QUARK, {"attn": "mxfp4", "mlp": "fp8"}, {"dtype": "float16"}),
    "dense-tensors-sliced": ("llama", TENSORS, {"": "bf16"}, TWO),
    "experts-tensors": ("qwen3_moe", TENSORS, {"attn": "fp8", "experts": "mxfp4"}, {}),
    "experts-quark-sliced": ("qwen3_moe", QUARK, {"": "bf16"}, TWO),
    "shared-experts-tensors-sliced": ("qwen2_moe", TENSORS, {"": "bf16"}, TWO),
    "experts-quark-apart": ("qwen3_moe", QUARK, {"attn": "bf16", "experts": "fp8"}, APART),
    "gpt-oss-apart": ("gpt_oss", QUARK, {"experts": "bf16"}, APART),  # in gpt-oss's own format
    "gpt-oss-tensors-apart": ("gpt_oss", TENSORS, {"": "bf16"}, APART),
    "gpt-oss-quark-sliced": ("gpt_oss", QUARK, {"": "bf16"}, TWO),
}


@pytest.mark.parametrize(("kind", "format", "modes", "options"), CASES.values(), ids=CASES)
def test_it_gives_the_references_log_probabilities(engine, tmp_path, kind, format, modes, options):
    saved = Saved(tmp_path, kind, format, modes)
    saved.assert_served(engine(saved.folder, **options), options.get("tensor_parallel_size", 1))


def following(choices):
    """A hook that gives one of gpt-oss's routers these experts, if they tie with its own."""

    def hook(router, inputs, output):
        logits, index = output[0], torch.tensor(choices)
        theirs, own = logits.gather(1, index), logits.gather(1, output[2])
        assert (own.sum(1) - theirs.sum(1)).max() < 0.05
        return logits, theirs.softmax(1), index

    return hook


def test_gpt_oss_differs_over_two_ranks_only_by_ties_in_its_router(engine, tmp_path):
    """Each rank rounds its share of a sum to bf16, and a last bit can change a token's experts."""
    saved = Saved(tmp_path, "gpt_oss", QUARK, {"experts": "bf16"}, num_local_experts=32)
    prompt = torch.randint(1, 127, (120,), generator=torch.Generator().manual_seed(0)).tolist()
    for ranks in (1, 2):
        served = engine(saved.folder, [prompt], tensor_parallel_size=ranks, enforce_eager=True)
        layers = zip(saved.reference.model.layers, served.ranks[0]["routing"], strict=True)
        hooks = [layer.mlp.router.register_forward_hook(following(own)) for layer, own in layers]
        saved.assert_served(served, ranks)
        for hook in hooks:
            hook.remove()


def test_it_compiles_and_the_cache_tells_activations_apart(engine, tmp_path):
    for activations, is_cached in (("mxfp4", False), ("bf16", False), ("bf16", True)):
        saved = Saved(tmp_path, "qwen3_moe", TENSORS, {"": activations}, num_hidden_layers=1)
        served = engine(saved.folder, enforce_eager=False)
        saved.assert_served(served)
        assert ("Directly load" in served.log) == is_cached
        assert ("Compiling a graph" in served.log) != is_cached


def test_the_pass_fuses_only_a_gate_that_is_all_that_reads_a_product(run):
    run("-m", "tests.serving.gates")


def test_the_compiler_moves_an_mlps_gate_into_its_product(engine, tmp_path):
    saved = Saved(tmp_path, "llama", TENSORS, {"": "bf16"}, num_hidden_layers=1)
    served = engine(saved.folder, enforce_eager=False)
    saved.assert_served(served)
    assert served.ranks[0]["gated"] == {"1x256x64": "precompiled"}


def test_vllms_options_choose_other_activations_or_its_own_kernel(engine, tmp_path):
    saved = Saved(tmp_path, "qwen3_moe", QUARK, {"": "bf16"})
    options = {"moe": {"activation": "fp8_per_token"}}
    served = engine(saved.folder, quantization_config=options, linear_backend="emulation")
    saved.modes |= {name: "fp8" for name in saved.modes if "experts" in name}
    saved.assert_served(served, left=["attn"])
    assert "o_proj, the first of its kind, is left to vLLM: --linear-backend names" in served.log
