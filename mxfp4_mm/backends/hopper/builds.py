"""The kernels that a configuration compiles for a product, and their macros."""

from dataclasses import replace

from mxfp4_mm.backends.hopper.compiler import Build
from mxfp4_mm.backends.hopper.config import (
    DirectConfig,
    HopperConfig,
    PipelinedConfig,
    TiledConfig,
)
from mxfp4_mm.backends.hopper.product import Product
from mxfp4_mm.layouts import ceil_div

_ACTIVATIONS = {"bf16": 0, "fp8": 1, "mxfp4": 2}  # as in quantize.cuh
_REGISTERS = 512  # for each lane of each quarter of an SM
# What a slab of `tiled.cu` needs beside its sums: for each block in a batch, and for the rest.
_BLOCK_REGISTERS, _OTHER_REGISTERS = 28, 36


def _build(name: str, threads: int, shared_bytes: int, **macros: int | str) -> Build:
    named = ((key.upper(), int(v) if isinstance(v, bool) else v) for key, v in macros.items())
    return Build(name, tuple(named), threads, shared_bytes)


def runnable(config: HopperConfig) -> HopperConfig:
    """`config`, or what has taken its place."""
    if isinstance(config, PipelinedConfig) and not config.round_warps:
        return config.as_tiled()
    return config


def is_prepared(config: HopperConfig, product: Product) -> bool:
    """Whether the GEMM is given x as the bf16 values to multiply, by `quantize_a.cu`."""
    if not isinstance(config, TiledConfig):
        return product.activations == "fp8"
    quantizes = product.activations == "mxfp4" and config.converters > 0
    return config.bits == 16 and product.activations != "bf16" and not quantizes


def _formats(config: HopperConfig, product: Product) -> dict[str, int]:
    prepared = is_prepared(config, product)
    return {
        "shuffled": product.shuffled,
        "grouped": product.groups > 0,
        "activations": _ACTIVATIONS["bf16" if prepared else product.activations],
        "half_x": product.half and not prepared,
        "half_out": product.half,
        "aligned_n": product.n % 4 == 0,
    }


def _wgmma_operands(tile_m: int) -> dict[str, str]:
    """See wgmma.cuh."""
    sums = tile_m // 2
    numbers = [f"%{i}" for i in range(sums + 5)]
    outputs, weights = ",".join(numbers[:sums]), ",".join(numbers[sums:-1])
    return {
        "sum_operands": ",".join(f"SUM({i})" for i in range(sums)),
        "wgmma_operands": f"{{{outputs}}},{{{weights}}},{numbers[-1]}",
    }


def quantize_build(product: Product) -> Build:
    k = product.k if product.activations == "fp8" else 32  # MXFP4 does not look at whole rows
    activations = _ACTIVATIONS[product.activations]
    return _build("quantize_a", 256, 0, k=k, activations=activations, half_x=product.half)


def survey_rows(product: Product) -> int:
    """Weight rows for each block of `narrow.cu`. A stack has so many that more are faster."""
    return 128 if product.groups else 32


def narrow_build(product: Product) -> Build:
    return _build(
        "narrow",
        256,
        0,
        k=product.k,
        activations=_ACTIVATIONS[product.activations],
        half_x=product.half,
        shuffled=product.shuffled,
        grouped=product.groups > 0,
        survey_rows=survey_rows(product),
    )


def direct_build(config: DirectConfig, product: Product) -> Build:
    return _build(
        "direct",
        32 * config.warps,
        config.shared_bytes,
        k=product.k,
        tile_m=config.tile_m,
        tile_n=config.tile_n,
        warps=config.warps,
        split=config.split,
        short_n=product.n < config.tile_n,
        **_formats(config, product),
    )


def pipelined_build(config: PipelinedConfig, product: Product) -> Build:
    return _build(
        "pipelined",
        config.threads(product.k),
        config.shared_bytes,
        k=product.k,
        tile_m=config.tile_m,
        tile_n=config.tile_n,
        split=config.split,
        teams=config.teams,
        quantize_warps=config.round_warps,
        aligned_n=True,
        step=config.step,
        stages=config.slots,
        **_wgmma_operands(config.tile_m),
    )


def _share_registers(config: TiledConfig, converters: int, product: Product) -> dict[str, int]:
    """The block's threads, the length of a batch, and the registers of each role.

    Registers of 0 mean equal shares. Only whole warpgroups can hand theirs over, so that pads the
    block with idle warps.
    """
    warps = config.consumer_warps + 1 + converters
    promotes = config.bits == 8 and product.activations == "fp8"
    sums = config.slabs * config.tile_m // 2
    totals = (sums if sums <= 80 else sums // 2) * promotes  # see `Totals` in consumer.cuh
    groups, consumers = ceil_div(warps, 4), config.consumer_warps // 4
    equal = _REGISTERS // groups // 8 * 8
    is_lean = promotes and not product.groups  # a stack's scheduler needs more
    others = 24 if is_lean else 40 if consumers <= 2 or converters else 32
    raised = min(240, (equal * groups - others * (groups - consumers)) // consumers // 8 * 8)

    def needed(batch: int) -> int:
        return sums + totals + (batch * _BLOCK_REGISTERS + _OTHER_REGISTERS) * config.slabs

    batch = 2 if config.slabs == 1 and needed(2) <= max(equal, raised) else 1
    if needed(batch) <= equal or raised <= equal or (converters and warps % 4):
        return {"warps": warps, "batch": batch, "consumer_registers": 0, "producer_registers": 0}
    return {
        "warps": 4 * groups,
        "batch": batch,
        "consumer_registers": raised,
        "producer_registers": others,
    }


def _spare_warps(config: TiledConfig) -> int:
    """Converters for fp16: as many as fill the producer's warpgroup, and another if one fits."""
    return 7 if config.consumer_warps <= 8 and config.slabs * config.tile_m <= 128 else 3


def tiled_build(config: TiledConfig, product: Product) -> Build:
    formats = _formats(config, product)
    converts = config.bits == 16 and (formats["activations"] or formats["half_x"])
    converters = (config.converters or _spare_warps(config)) if converts else 0
    registers = _share_registers(config, converters, product)
    ragged = product.k % (config.step if product.shuffled else 512) != 0
    layout = 20 if ragged and not product.shuffled else 16, product.groups > 0
    wide = config if config.bits == 16 else replace(config, bits=16, step=128 * config.teams)
    (stages, shared_bytes), (wide_stages, wide_bytes) = config.ring(*layout), wide.ring(*layout)
    return _build(
        "tiled",
        32 * registers.pop("warps"),
        max(shared_bytes, wide_bytes),
        tile_m=config.tile_m,
        tile_n=config.tile_n,
        slabs=config.slabs,
        teams=config.teams,
        split=config.split,
        multicast=config.multicast,
        converters=converters,
        step_8=config.step,
        stages_8=stages if config.bits == 8 else 0,
        step_16=wide.step,
        stages_16=wide_stages,
        ragged_k=ragged,
        **registers,
        **formats,
        **_wgmma_operands(config.tile_m),
    )


def builds_of(config: HopperConfig, product: Product) -> list[Build]:
    """The kernels of one call, in the order of their launches."""
    config = runnable(config)
    first = [quantize_build(product)] if is_prepared(config, product) else []
    if isinstance(config, DirectConfig):
        return [*first, direct_build(config, product)]
    if isinstance(config, PipelinedConfig):
        return [pipelined_build(config, product)]
    if config.bits == 16:
        return [*first, tiled_build(config, product)]
    return [narrow_build(product), tiled_build(config, product)]
