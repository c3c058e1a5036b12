"""`python -m tests.serving.gates` runs the plug-in's compiler pass on small graphs."""

import torch
from torch._inductor.pattern_matcher import fwd_only
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.nn.functional import gelu, silu

from mxfp4_mm import quantize
from mxfp4_mm.vllm import fusion

FUSED = {
    "plain": lambda y: silu(y[..., :48]) * y[..., 48:],
    "with a batch of one": lambda y: FUSED["plain"](y.view(1, len(y), -1)),
}
LEFT = {
    "the halves swapped": lambda y: silu(y[..., 48:]) * y[..., :48],
    "another gate": lambda y: gelu(y[..., :48]) * y[..., 48:],
    "a product that is used again": lambda y: FUSED["plain"](y) + y[..., :1],
    "also before its view": lambda y: FUSED["with a batch of one"](y) + y[..., :1],
    "rows of another width": lambda y: silu((z := y.view(-1, 48))[..., :24]) * z[..., 24:],
    "halves of the rows": lambda y: silu(y[:3]) * y[3:],
    "something added, as by LoRA": lambda y: FUSED["plain"](y + 1),
}


def operators_after_the_pass(gate, dtype=torch.bfloat16, has_bias=False, activations="bf16"):
    x, bias = torch.randn(6, 64, dtype=dtype), torch.randn(96, dtype=dtype)
    operands = [x, *quantize(torch.randn(96, 64, dtype=torch.bfloat16) / 8), *[bias] * has_bias]

    def layer(x, codes, scales, bias):
        return gate(torch.ops.mxfp4_mm.linear(x, codes, scales, bias, None, activations))

    operands += [None] * (not has_bias)
    with FakeTensorMode() as mode, V.set_fake_mode(mode):
        module = fwd_only(layer, [t if t is None else mode.from_tensor(t) for t in operands])
        fusion.GateFusion()(module.graph)
    module.graph.eliminate_dead_code()
    module.recompile()
    torch.testing.assert_close(module(*operands), layer(*operands), rtol=2**-6, atol=1e-4)
    names = [str(node.target).split(".") for node in module.graph.nodes]
    return [name[1] for name in names if name[0] == "mxfp4_mm"]


def main():
    torch.manual_seed(0)
    fusion.READY.add(((96, 32), "bf16"))
    for name, gate in FUSED.items():
        assert operators_after_the_pass(gate) == ["gated_linear"], name
        assert operators_after_the_pass(gate, torch.float16, True) == ["gated_linear"], name
    for name, gate in LEFT.items():
        assert operators_after_the_pass(gate) == ["linear"], name
    # Its kernels would compile in the middle of serving.
    assert operators_after_the_pass(FUSED["plain"], activations="fp8") == ["linear"]


if __name__ == "__main__":
    main()
