"""What the tests ask of each of vLLM's workers, which import this before they load the model."""

from collections import defaultdict

import torch

from mxfp4_mm import MXFP4Experts, Swiglu, layer
from mxfp4_mm.backends.triton.experts import FEW_PAIRS
from mxfp4_mm.harness.oracle import exact_activations, exact_fp8
from mxfp4_mm.runtime import binding

PRECOMPILED, SORTED, ROUTING = set(), set(), defaultdict(list)


def _precompile(problems, original=layer.precompile_problems):
    PRECOMPILED.update(problems)
    original(problems)


def _mix(self, x, index, weights, original=MXFP4Experts.forward):
    """Notes what decides the kernels around the products, and each token's experts."""
    SORTED.add((x.dtype, index.dtype, weights.dtype, index.numel() > FEW_PAIRS))
    ROUTING[self].append(index)
    return original(self, x, index, weights)


layer.precompile_problems, MXFP4Experts.forward = _precompile, _mix


def _activations(module):
    """Rounding x beforehand changes nothing if the layer rounds it so itself."""
    method, is_stack = module.quant_method, hasattr(module, "w2_weight_scale")
    scales = module.w13_weight_scale if is_stack else module.weight_scale
    x = torch.randn(4, 32 * scales.shape[-1]).clamp(-3.5, 3.5).bfloat16()
    x[:, 0] = 3.5  # which makes FP8's scale a power of two, so that 16 bits hold the rounded x
    routing = []
    if is_stack:
        index = torch.arange(module.global_num_experts, dtype=torch.int32).repeat(4, 1)
        routing = [each.to(scales.device) for each in (torch.ones(index.shape), index)]

    def result(x):
        return method.apply(module, x.to(scales.device, module.params_dtype), *routing)

    for name, rounded in (("mxfp4", exact_activations), ("fp8", exact_fp8)):
        if torch.equal(result(x), result(rounded(x))):
            return name
    return "bf16"


class Probes:
    def mark_the_start(self):
        self.ready = PRECOMPILED | SORTED
        ROUTING.clear()

    @torch.inference_mode()
    def describe(self):
        """`late` is what ran, though a GPU would have had no kernel for it at the start."""
        ran = {each.problem for kinds in binding._BINDINGS.values() for each in kinds} | SORTED
        found = {"late": [*map(str, ran - self.ready)], "methods": {}}
        silu = Swiglu().epilogue
        gated = (each for kinds in binding._BINDINGS.values() for each in kinds if each._gated)
        found["gated"] = {
            str(each.problem.shape): "precompiled"
            * (each.problem.with_epilogue(silu) in self.ready)
            for each in gated
        }
        found["routing"] = [torch.cat(calls).tolist() for calls in ROUTING.values()]
        for name, module in self.get_model().named_modules():
            kind = type(getattr(module, "quant_method", None))
            if kind.__module__.startswith("mxfp4_mm"):
                found["methods"][name] = [kind.__name__, _activations(module)]
        return found
