"""`linear` on Hopper: weights in the standard layout, and any format of activations."""

import functools
from collections.abc import Callable, Iterable

import torch

from mxfp4_mm.backends.hopper.builds import builds_of
from mxfp4_mm.backends.hopper.config import HopperConfig
from mxfp4_mm.backends.hopper.driver import load_kernels, use_context
from mxfp4_mm.backends.hopper.launch import Multiply, bind_multiply
from mxfp4_mm.backends.hopper.product import Product
from mxfp4_mm.backends.hopper.selection import best_config, bucket_of, reachable_configs
from mxfp4_mm.internals import allocate_on_gpu, current_stream_handle

Tensor = torch.Tensor
# (x [M, K], codes [N, K/2], scales [N, K/32], bias [N], out [M, N]) -> `out`, or a new tensor.
# M is at least 1. All are contiguous and 16-byte aligned, `out` overlaps no other, and their device
# is the current one.
Linear = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor | None], Tensor]
# N, K, the format of the activations, x's dtype, and whether there is a bias.
Request = tuple[int, int, str, torch.dtype, bool]


def _product(n: int, k: int, activations: str, dtype: torch.dtype) -> Product:
    return Product(n, k, activations, shuffled=False, half=dtype is torch.float16)


def _count_sms(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.lru_cache(maxsize=1024)
def bind_linear(
    n: int,
    k: int,
    activations: str,
    dtype: torch.dtype,
    has_bias: bool,
    device: torch.device,
    cache_dir: str | None = None,
) -> Linear:
    """The call for one shape of weight, at every M. A kernel is compiled when an M first needs it.

    K is a multiple of 32. The same kernels run with and without a bias.
    """
    product, index, strides = _product(n, k, activations, dtype), device.index, (n, 1)
    by_bucket: dict[int, Multiply] = {}

    @functools.cache
    def bind(config: HopperConfig) -> Multiply:
        return bind_multiply(config, product, index, cache_dir)

    def choose(bucket: int) -> Multiply:
        by_bucket[bucket] = bind(best_config(product, bucket, _count_sms(index)))
        return by_bucket[bucket]

    def run(
        x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor | None
    ) -> Tensor:
        m = x.shape[0]
        bucket = bucket_of(m)
        multiply = by_bucket.get(bucket) or choose(bucket)
        if out is None:
            out = allocate_on_gpu((m, n), strides, dtype)
        use_context(index)
        multiply(
            current_stream_handle(index),
            m,
            x.data_ptr(),
            codes.data_ptr(),
            scales.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            out.data_ptr(),
        )
        return out

    return run


def precompile_linear(requests: Iterable[Request], cache_dir: str | None = None) -> None:
    """Compile in parallel all that these weights need at any M, and load it on the current GPU."""
    device = torch.cuda.current_device()
    products = {_product(n, k, activations, dtype) for n, k, activations, dtype, _ in requests}
    builds = [
        build
        for product in products
        for config in reachable_configs(product, _count_sms(device))
        for build in builds_of(config, product)
    ]
    load_kernels(builds, device, cache_dir)
