"""Which Hopper kernel runs a shape."""

from mxfp4_mm.kernels.hopper.config import DirectConfig, HopperConfig, PipelinedConfig
from mxfp4_mm.shapes import Shape


def default_hopper_config(shape: Shape, sms: int) -> HopperConfig:
    if shape.m <= 32:
        return DirectConfig(16, 32, 8)
    return (
        PipelinedConfig(64, 128, 2, 1, 8, 128, 8)
        if shape.m <= 256
        else PipelinedConfig(128, 128, 1, 1, 0, 256, 2)
    )


def hopper_candidates(shape: Shape, sms: int) -> list[HopperConfig]:
    return [default_hopper_config(shape, sms), DirectConfig(8, 16, 8), DirectConfig(8, 32, 8)]


def hopper_variants(k):
    P, D = PipelinedConfig, DirectConfig
    return [
        D(8, 16, 8),
        D(16, 32, 8),
        D(16, 32, 28, 2),
        P(16, 128, 4, 2, 4, 256, 2),
        P(32, 64, 2, 2, 8, 128, 8),
        P(64, 128, 2, 1, 8, 128, 8),
        P(64, 192, 2, 1, 8, 128, 6),
        P(128, 128, 1, 1, 0, 256, 2),
        P(128, 64, 1, 2, 0, 128, 4),
    ]
