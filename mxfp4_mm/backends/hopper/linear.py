"""`linear` and `grouped_linear` on Hopper, for weights in the standard layout."""

import functools
from collections.abc import Sequence

import torch

from mxfp4_mm.backends.base import aligned
from mxfp4_mm.backends.hopper.builds import builds_of
from mxfp4_mm.backends.hopper.config import HopperConfig
from mxfp4_mm.backends.hopper.driver import KEPT_SIZES, load_kernels, use_context
from mxfp4_mm.backends.hopper.launch import Multiply, bind_multiply
from mxfp4_mm.backends.hopper.product import Product
from mxfp4_mm.backends.hopper.selection import best_config, bucket_of, reachable_configs
from mxfp4_mm.internals import allocate_on_gpu, current_stream_handle
from mxfp4_mm.problem import Linear, LinearProblem
from mxfp4_mm.target import Target

Tensor = torch.Tensor


def product_of(problem: LinearProblem) -> Product:
    """The same kernels run with and without a bias."""
    operation, half = problem.operation, problem.dtype is torch.float16
    groups = operation.groups if problem.is_stack else 0
    return Product(problem.n, problem.k, operation.activations, False, half, groups)


@functools.lru_cache(maxsize=1024)
def bind_linear(product: Product, target: Target, cache_dir: str | None = None) -> Linear:
    """The call for one shape of weight. A kernel is compiled when an M first needs it."""
    n, k, groups, index = product.n, product.k, product.groups, target.device.index
    dtype, row_strides = torch.float16 if product.half else torch.bfloat16, (n, 1)

    @functools.cache
    def bind(config: HopperConfig) -> Multiply:
        return bind_multiply(config, product, index, cache_dir)

    @functools.lru_cache(maxsize=KEPT_SIZES)
    def choose(m: int) -> Multiply:
        return bind(best_config(product, bucket_of(m, groups), target.compute_units))

    def run(
        x: Tensor,
        codes: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        out: Tensor | None,
        ends: Tensor | None = None,
    ) -> Tensor:
        at_x, at_codes, at_scales = x.data_ptr(), codes.data_ptr(), scales.data_ptr()
        at_bias = 0 if bias is None else bias.data_ptr()
        at_ends = 0 if ends is None else ends.data_ptr()
        if (at_x | at_codes | at_scales | at_bias | at_ends) & 15:
            x, codes, scales, bias, ends = aligned(x, codes, scales, bias, ends)
            return run(x, codes, scales, bias, out, ends)
        m, rank = x.numel() // k, x.ndim
        if out is None and rank == 2:
            out = allocate_on_gpu((m, n), row_strides, dtype)
        elif out is None and rank == 3:
            length = x.shape[1]
            out = allocate_on_gpu((m // length, length, n), (length * n, n, 1), dtype)
        elif out is None:
            out = x.new_empty((*x.shape[:-1], n))
        use_context(index)
        stream = current_stream_handle(index)
        choose(m)(stream, m, at_x, at_codes, at_scales, at_bias, out.data_ptr(), at_ends)
        return out

    return run


def precompile_linears(problems: Sequence[LinearProblem]) -> None:
    """Compile in parallel all that these weights need at any M, and load it on their one GPU."""
    target, cache_dir = problems[0].target, problems[0].settings.cache_dir
    builds = [
        build
        for product in set(map(product_of, problems))
        for config in reachable_configs(product, target.compute_units)
        for build in builds_of(config, product)
    ]
    load_kernels(builds, target.device.index, cache_dir)
