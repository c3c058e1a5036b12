"""A compiler pass that moves an MLP's `silu(gate) * up` into the product before it.

That saves a launch and half of the product's stores, and lets the next product start early.
"""

from typing import Any

import torch
from torch._inductor.pattern_matcher import PatternMatcherPass, fwd_only, register_replacement
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, Node, map_arg
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.model_executor.layers.activation import SiluAndMul

from mxfp4_mm import Swiglu
from mxfp4_mm.vllm.logs import log_layer
from mxfp4_mm.vllm.versions import explaining_moved_names

SILU, _OURS = Swiglu(), torch.ops.mxfp4_mm
_VIEWS = (torch.ops.aten.reshape.default, torch.ops.aten.view.default)
# The shapes of the codes, and the activations, whose kernels have been compiled with the gate.
READY: set[tuple[tuple[int, ...], str]] = set()


def _product_behind(rows: Any) -> Any:
    """The call of `linear` that gives `rows` and nothing else, perhaps through a view."""
    width, product = rows.meta["val"].shape[-1], rows.args[0] if rows.target in _VIEWS else rows
    if product.target != _OURS.linear.default or (product is not rows and len(product.users) > 1):
        return None
    shape = tuple(product.args[1].meta["val"].shape)
    return product if (shape, product.args[5]) in READY and shape[0] == width else None


def _follows_a_product(match: Any) -> bool:
    rows = match.kwargs["rows"]
    return {*rows.users} <= {*match.nodes} and _product_behind(rows) is not None


def _call(graph: Graph, operator: Any, *arguments: Any) -> Node:
    node, values = graph.call_function(operator, arguments), lambda each: each.meta["val"]
    with values(arguments[0]).fake_mode:
        node.meta["val"] = operator(*map_arg(arguments, values))
    return node


class GateFusion(InductorPass):
    """torch's matcher turns such a gate into `swiglu`, which is then merged with its product."""

    @explaining_moved_names()
    def __call__(self, graph: Graph) -> None:
        patterns = PatternMatcherPass()
        with torch._guards.tracing(None), FakeTensorMode():
            register_replacement(
                lambda rows: SiluAndMul.forward_native(rows),
                lambda rows: _OURS.swiglu(rows, *SILU.epilogue),
                [torch.empty(5, 6, dtype=torch.bfloat16)], fwd_only, patterns, _follows_a_product,
            )  # fmt: skip
        patterns.apply(graph)
        for gate in graph.find_nodes(op="call_function", target=_OURS.swiglu.default):
            if product := _product_behind(rows := gate.args[0]):
                operands = *product.args[:4], product.args[5], *gate.args[1:]
                with graph.inserting_before(product):
                    result = _call(graph, _OURS.gated_linear.default, *operands)
                if rows is not product:
                    with graph.inserting_before(gate):
                        sizes = [*rows.args[1][:-1], result.meta["val"].shape[-1]]
                        result = _call(graph, rows.target, result, sizes)
                gate.replace_all_uses_with(result)  # vLLM then drops what is left over
                log_layer("An MLP's gate", "runs within the product before it")


def add_the_pass() -> None:
    """vLLM's option for a pass is the user's, and is read before some models have their layers."""
    original = PostGradPassManager.configure

    def configure(manager: PostGradPassManager, config: Any) -> None:
        original(manager, config)
        if READY:
            manager.add(GateFusion())

    PostGradPassManager.configure = configure
