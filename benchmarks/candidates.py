"""The configurations and the shapes that `benchmarks.sweep` times."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from benchmarks.layers import HELD_OUT
from mxfp4_mm.backends.cuda.config import CudaConfig
from mxfp4_mm.backends.cuda.direct import DirectConfig
from mxfp4_mm.backends.cuda.heuristic import ANY_GATE
from mxfp4_mm.backends.cuda.pipelined import PipelinedConfig
from mxfp4_mm.backends.cuda.stream_k import StreamKConfig
from mxfp4_mm.backends.cuda.tiled import TiledConfig
from mxfp4_mm.layouts import K_MULTIPLE, N_MULTIPLE
from mxfp4_mm.problem import TASK_OPERATION, Operation, Problem, Settings
from mxfp4_mm.shapes import BENCHMARK_SHAPES, TASK_SHAPES, Shape
from mxfp4_mm.target import Target

# tile_m, tile_n, warps, split
_DIRECT_STANDARD = (
    (8, 16, 8, 1),
    (8, 16, 16, 1),
    (8, 32, 8, 1),
    (8, 32, 16, 1),
    (16, 16, 8, 1),
    (16, 16, 16, 1),
    (16, 32, 8, 1),
    (16, 32, 16, 1),
)
# The tuner stores these where release 0.1.0 reads them, and it refuses a tile_n above 64.
_DIRECT_TASK = (
    (8, 16, 8, 1),
    (8, 32, 16, 1),
    (8, 32, 28, 2),
    (16, 16, 8, 1),
    (16, 32, 8, 1),
    (16, 32, 16, 1),
    (16, 32, 28, 2),
)
# tile_m, tile_n, split, teams, round_warps, step. The selection sets the number of stages.
_PIPELINED = (
    (16, 128, 1, 2, 4, 128),
    (32, 64, 2, 2, 8, 128),
    (32, 128, 1, 2, 4, 128),
    (32, 128, 2, 1, 8, 128),
    (64, 64, 2, 2, 8, 128),
    (64, 128, 2, 1, 8, 128),
    (64, 128, 4, 1, 8, 128),
    (64, 192, 2, 1, 8, 128),
)


def _short_tiles(tile_m: int, converters: int = 0) -> list[TiledConfig]:
    """For M up to 64, where the weights set the pace and every SM needs its share of them."""
    narrow = [(64, 2, 4), (64, 2, 2), (64, 2, 1)]
    wide = [(128, 2 if tile_m <= 16 else 1, split) for split in (2, 1)]
    return [
        TiledConfig(tile_m, tile_n, teams=teams, split=split, converters=converters, step=256)
        for tile_n, teams, split in narrow + wide
    ] + [
        TiledConfig(tile_m, 192, converters=converters, step=256 if tile_m <= 32 else 128),
        TiledConfig(tile_m, 256, slabs=2, converters=converters, step=256 if tile_m <= 32 else 128),
    ]


def _tall_tiles(bits: int) -> list[TiledConfig]:
    """Many heights, so that some tile wastes few rows and fills the last wave."""
    step, middle, tall = 256 if bits == 8 else 128, (80, 96, 112, 128), range(144, 257, 16)
    return [
        *(TiledConfig(m, 64, bits, teams=2, split=s, step=256) for m in (96, 128) for s in (2, 1)),
        *(TiledConfig(m, 128, bits, split=s, step=step) for m in middle for s in (2, 1)),
        *(TiledConfig(m, 128, bits) for m in tall if m != 240),
        *(StreamKConfig(m, 128, bits, step=step) for m in middle),
        *(StreamKConfig(m, 128, bits) for m in (144, 160, 176, 192, 224, 256)),
    ]


_SHORT: list[CudaConfig] = [
    *(config for tile_m in (16, 32, 48, 64) for config in _short_tiles(tile_m)),
    TiledConfig(16, 64, teams=4, split=2, step=512),
    TiledConfig(16, 128, step=256),
    *(StreamKConfig(m, n, step=256) for m in (16, 32) for n in (128, 192)),
    TiledConfig(32, 128, teams=2, step=256),
    StreamKConfig(16, 256, step=256),
    *(StreamKConfig(m, 128, step=512) for m in (16, 32)),
    *(StreamKConfig(m, n) for m in (48, 64) for n in (128, 192)),
]
_SIXTEEN_BITS = [
    *_tall_tiles(16),
    *(TiledConfig(m, 128, split=2) for m in (160, 192, 256)),  # with 8 bits these spill
    # With 8 bits, a multicast gains nothing.
    *(TiledConfig(m, 128, multicast=2) for m in (160, 176, 192, 224, 256)),
    *(StreamKConfig(m, 128, multicast=2) for m in (192, 256)),
    *(kind(m, 192) for m in (80, 96, 112, 128, 144) for kind in (TiledConfig, StreamKConfig)),
]
_EIGHT_BITS = [
    *_tall_tiles(8),
    *(TiledConfig(64, 64, 8, teams=2, split=s, step=256) for s in (2, 1)),
    *(TiledConfig(64, 128, 8, split=s, step=256) for s in (2, 1)),
    *(TiledConfig(m, 192, 8) for m in (64, 80)),
    *(StreamKConfig(m, 128, 8, step=256) for m in (32, 64)),
]
_FEW_ROWS = [*(DirectConfig(*fields) for fields in _DIRECT_STANDARD[:4]), *_SHORT]
# A short tile's loads, decoding and wgmma wait for each other, which sixteen warps hide best.
# `_SHORT` has some such tiles already.
_MANY_WARPS = [
    *(TiledConfig(m, 256, step=256) for m in (16, 32)),
    StreamKConfig(32, 256, step=256),
    TiledConfig(16, 64, teams=4, step=512),
    *(TiledConfig(32, 64, teams=4, split=s, step=512) for s in (1, 2)),
    *(TiledConfig(16, 128, teams=2, split=s, step=256) for s in (3, 4)),  # taller ones spill
    TiledConfig(48, 128, teams=2, step=256),
]


def _finer_splits(heights: Iterable[int], bits: int = 16) -> list[TiledConfig]:
    """They fill the SMs where halves cannot, at less cost than Stream-K."""
    return [
        TiledConfig(m, n, bits, split=split, step=256 if m * bits <= 128 * 8 else 128)
        for m in heights
        for n, split in ((128, 3), (128, 4), (192, 2), (192, 3), (192, 4))
        if n == 128 or m * (16 // bits) <= 160
    ]


def _also_reordered(configs: Sequence[CudaConfig]) -> list[CudaConfig]:
    """Taller tiles hide their decoding behind the tensor cores."""
    tiles = (each for each in configs if isinstance(each, TiledConfig) and each.tile_m <= 112)
    return [*configs, *(replace(each, reorders=True) for each in tiles)]


# A stack has enough tiles without sharing K, and gains nothing from taller ones.
_GROUPED: list[CudaConfig] = [
    *(DirectConfig(*fields) for fields in ((8, 16, 8), (8, 32, 4), (8, 32, 8), (8, 64, 4))),
    *(TiledConfig(m, n, step=256) for m in (16, 24, 32, 48) for n in (128, 192)),
    *(TiledConfig(m, 256, step=256) for m in (16, 24, 32)),
    *(TiledConfig(m, 128, step=512) for m in (16, 24, 32)),
    *(TiledConfig(m, n) for m in (64, 80, 96) for n in (128, 192)),
    *(TiledConfig(m, n) for m, n in ((128, 128), (144, 192), (160, 128))),
]
_GROUPED_FP8 = [
    *(TiledConfig(m, 128, 8, step=256) for m in (16, 24, 32, 48, 64, 80, 96, 128)),
    *(TiledConfig(m, 192, 8, step=256) for m in (16, 24, 32, 48, 64)),
    *(TiledConfig(m, 256, 8, step=256) for m in (16, 24)),
    *(TiledConfig(m, 128, 8, step=512) for m in (16, 24, 32, 48)),
    *(TiledConfig(m, 128, 8) for m in (144, 160, 192)),
    TiledConfig(192, 128, 8, multicast=2),
]

# MXFP4 activations get no 8-bit tiles. A trained model's do not fit int8, and would only pay for
# the attempt.
_HOPPER: dict[str, list[CudaConfig]] = {
    "task": [
        *(DirectConfig(*fields) for fields in _DIRECT_TASK),
        *(PipelinedConfig(*(*fields, 4)) for fields in _PIPELINED),
        # The task's call keeps to few launches and to a temporary of about the size of A.
        *(each for each in (*_SHORT, *_SIXTEEN_BITS) if not isinstance(each, StreamKConfig)),
        TiledConfig(152, 128),
    ],
    "bf16": _also_reordered(
        [*_FEW_ROWS, *_MANY_WARPS, *_SIXTEEN_BITS, *_finer_splits(range(16, 161, 16))]
    ),
    "fp8": [
        *_FEW_ROWS,
        *_MANY_WARPS,
        *_EIGHT_BITS,
        *_finer_splits((16, 32)),
        *_finer_splits(range(64, 161, 16), 8),
    ],
    "mxfp4": [
        *_FEW_ROWS,
        *_SIXTEEN_BITS,
        *_short_tiles(16, 3),
        *_short_tiles(32, 7)[:5],
    ],
    "grouped bf16": _also_reordered(_GROUPED),
    "grouped fp8": [*(each for each in _GROUPED if each.tile_m <= 32), *_GROUPED_FP8],
    "grouped mxfp4": _GROUPED,
}

# tile_m, tile_n, slabs. Without wgmma a warp reads x from shared memory itself, so two slabs halve
# those reads.
_MMA_TILES = (
    *((m, 128, 1) for m in (16, 32, 48, 64, 96, 128)),
    *((m, 256, 1) for m in (16, 32)),
    *((m, 256, 2) for m in (16, 32, 48, 64)),
    (64, 128, 2),
)
_MMA: list[CudaConfig] = [
    *(DirectConfig(*fields) for fields in _DIRECT_STANDARD[:-1]),
    *(StreamKConfig(m, n, slabs=slabs) for m, n, slabs in _MMA_TILES),
    *(TiledConfig(m, 64, teams=2, step=256) for m in (32, 64)),
    *(TiledConfig(m, 128, slabs=2, teams=2, step=256) for m in (32, 64)),
]
_MMA_WIDE = [DirectConfig(16, 32, 16), DirectConfig(32, 32, 8)]  # which spill if they quantize
_MMA_GROUPED = [*_GROUPED[:4], *(TiledConfig(m, n, slabs=slabs) for m, n, slabs in _MMA_TILES)]
MODES = tuple(_HOPPER)


def candidates_of(mode: str, target: Target) -> list[CudaConfig]:
    if target.capabilities.warpgroup_matrix:
        return _HOPPER[mode]
    if mode == "task":
        return []
    return _MMA_GROUPED if "grouped" in mode else [*_MMA, *_MMA_WIDE * (mode != "mxfp4")]


_LARGE = (1, 8, 16, 32, 64, 128, 256, 1024, 4096)
# N and K, with their values of M: layers of common models, and some far from them.
SHAPES: dict[tuple[int, int], tuple[int, ...]] = {
    (4096, 4096): (*_LARGE, 48, 96, 192, 384, 512, 768),
    (14336, 4096): (*_LARGE, 4, 24, 48, 96, 160, 384, 640),
    (4096, 14336): (*_LARGE, 24, 80, 512),
    (28672, 8192): (*_LARGE[:-1], 48, 96, 384),
    (1024, 4096): (1, 8, 16, 32, 64, 128, 256, 512, 2048),
    (6144, 4096): (1, 2, 8, 16, 32, 64, 128, 320, 1536),
    (28672, 4096): (1, 8, 16, 24, 32, 64, 128),
    (8192, 8192): (1, 12, 40, 64, 128, 256, 704),
    (11008, 4096): (1, 16, 32, 72, 144, 448),
    (5760, 2880): (1, 16, 32, 64, 128, 288, 2048),
    (2880, 2880): (4, 24, 56, 112, 224, 896),
    (2048, 2048): (1, 8, 16, 32, 64, 128, 512, 3072),
    (1536, 512): (1, 16, 48, 128, 384, 1024, 8192),
    (50304, 1536): (1, 8, 32, 128, 512),
    (256, 7168): (1, 32, 64, 256, 2048),
    (3584, 18944): (9, 36, 70, 104, 136, 170, 280, 420, 560, 1100),
    (13824, 5120): (20, 44, 76, 110, 140, 200, 270, 340, 820, 1700),
    (4608, 3584): (11, 28, 78, 132, 210, 310, 530, 1250, 3300),
    (2560, 9728): (3, 18, 68, 150, 350, 660, 1400, 5500),
    (17920, 1536): (6, 40, 90, 165, 410, 1050),
}
for _shape in TASK_SHAPES:
    SHAPES[_shape.n, _shape.k] = (*SHAPES.get((_shape.n, _shape.k), ()), _shape.m)
# fp16 has the variants of bf16, and a rate of its own.
_ALSO_FP16 = (3584, 18944), (13824, 5120), (4608, 3584), (2560, 9728), (17920, 1536)

# The task's call has more cells at large M, where it must stay level with cuBLAS.
_TALL = {
    (3584, 3584): (1100, 2500),
    (1280, 5120): (1500, 6000),
    (768, 768): (1024, 2048, 8192),
    (5120, 13824): (1300,),
    (9728, 2560): (1800, 3000),
    (512, 1792): (1200, 4096),
    (640, 2048): (2048, 4096, 7000),
    (1152, 1152): (1024, 2300, 5000),
    (384, 3072): (3000, 8192),
    (2688, 896): (1024, 2048),
}

# N, K and the number of experts: of gpt-oss-20b, Qwen3-30B-A3B, Mixtral-8x7B and DeepSeek-V2-Lite,
# and then of Qwen3-235B-A22B over four ranks and Qwen3-Next-80B over two. The first product of
# each has a gate.
_STACKS = (
    *((5760, 2880, 32), (2880, 2880, 32), (1536, 2048, 128), (2048, 768, 128)),
    *((28672, 4096, 8), (4096, 14336, 8), (2816, 2048, 64), (2048, 1408, 64)),
    *((768, 4096, 128), (4096, 384, 128), (512, 2048, 512), (2048, 256, 512)),
)
_ROWS_AN_EXPERT = (1 / 8, 1 / 2, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512)
_MOST_STACKED_ROWS = 65536


def cells_of(mode: str, target: Target) -> list[Problem]:
    """The problems that a mode is timed on. Those of one weight stand together."""
    activations, settings = mode.removeprefix("grouped "), Settings()
    if activations != mode:
        return [
            Problem(Shape(int(e * rows), n, k), target, settings, operation)
            for index, (n, k, e) in enumerate(_STACKS)
            for gate in [None if index % 2 else ANY_GATE]
            for operation in [Operation(activations, False, e, "standard", "bfloat16", True, gate)]
            for rows in _ROWS_AN_EXPERT
            if e * rows <= _MOST_STACKED_ROWS
        ]
    operation = TASK_OPERATION if mode == "task" else Operation(mode, layout="standard")
    shapes = (SHAPES | _TALL if mode == "task" else SHAPES) | HELD_OUT
    cells = [
        Problem(Shape(m, n, k), target, settings, operation)
        for (n, k), ms in shapes.items()
        for m in ms
        if mode != "task" or not (n % N_MULTIPLE or k % K_MULTIPLE)
    ]
    fp16 = operation._replace(activations="fp16", dtype="float16")
    return cells + [
        each._replace(operation=fp16)
        for each in cells
        if mode == "bf16" and each.shape.m < 512 and each.shape[1:] in (*_ALSO_FP16, *HELD_OUT)
    ]


def is_held_out(problem: Problem) -> bool:
    """Whether it only judges the model, and has no part in setting it."""
    return problem.shape[1:] in HELD_OUT and not problem.operation.grouped


def is_benchmark(problem: Problem) -> bool:
    """Whether the task scores this call, which it does by the cold time alone."""
    return problem.operation == TASK_OPERATION and problem.shape in BENCHMARK_SHAPES
