"""A strict stand-in for aiter, which cannot run without an AMD GPU.

It has the signatures and the table lookup of two commits: "pin" (f3be04a12a, the leaderboard's)
and "head" (e4048607a5). It rejects what aiter would reject or silently misread, multiplies the
bytes that it is given, and records which kernel was asked for.
"""

import functools
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import torch

from mxfp4_mm.format import dequantize, quantize

FP4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
WIDEST = {32: 1024, 64: 1024, 96: 640, 128: 512, 160: 384, 192: 256, 224: 256, 256: 256}


def mangled(m, n):
    symbol = f"f4gemm_bf16_per1x32Fp4_BpreShuffle_{m}x{n}"
    return f"_ZN5aiter{len(symbol)}{symbol}E"


KERNELS = {mangled(m, n): (m, n) for m, most in WIDEST.items() for n in range(128, most + 1, 128)}
COMPOSABLE = "a4w4_blockscale_256x64x128x128_16x16_16x16_intrawave_v3"
TABLE = {
    (64, 7168, 2048): mangled(32, 128),
    (256, 3072, 1536): mangled(32, 128),
    (512, 256, 256): COMPOSABLE,
    (256, 800, 256): mangled(192, 256),  # the pinned table has rows like this wrong one
}


def up(value, multiple):
    return -(-value // multiple) * multiple


def scale_offsets(rows, cols):
    r, c = torch.arange(rows)[:, None], torch.arange(cols)
    tile = r // 32 * 32 * up(cols, 8) + c // 8 * 256
    return tile + c % 4 * 64 + r % 16 * 4 + c // 4 % 2 * 2 + r // 16 % 2


def dynamic_mxfp4_quant(x, scaling_mode="even"):
    assert x.ndim == 2
    packed, scales = quantize(x)
    return packed, scales.T.contiguous().T  # column-major, as aiter's are


def e8m0_shuffle(scale):
    rows, cols = scale.shape
    shuffled = torch.full((up(rows, 256) * up(cols, 8),), 255, dtype=torch.uint8)  # uninitialised
    shuffled[scale_offsets(rows, cols)] = scale.view(torch.uint8)
    return shuffled.view(-1, up(cols, 8)).view(scale.dtype)


def multiply(A, B, A_scale, B_scale, out):
    (m, half), n = A.shape, len(B)
    assert (A.dtype, B.dtype, A_scale.dtype, B_scale.dtype) == (FP4, FP4, E8M0, E8M0)
    assert all(tensor.is_contiguous() for tensor in (A, B, A_scale, B_scale, out))
    assert B.shape == (n, half) and n % 16 == 0
    assert half % 128 == 0, "the kernels would read scale padding"
    assert out.dtype == torch.bfloat16 and out.shape == (up(m, 32), n)
    scales = []
    for rows, shuffled in ((m, A_scale), (n, B_scale)):
        assert shuffled.shape == (up(rows, 256), half // 16)
        scales.append(shuffled.view(torch.uint8).flatten()[scale_offsets(rows, half // 16)])
    r, j = torch.arange(n)[:, None], torch.arange(half)
    b = B.view(torch.uint8).flatten()[r // 16 * 16 * half + j // 16 * 256 + r % 16 * 16 + j % 16]
    out.fill_(torch.nan)
    out[:m] = dequantize(A, scales[0]) @ dequantize(b, scales[1]).T


def install(monkeypatch, folder, version, cu_num=256):
    """Put the double in sys.modules. `version` is "pin", "head" or "head without gfx"."""
    calls = []
    prefix = ("gfx950", cu_num) if version == "head" else (cu_num,)

    @functools.lru_cache(maxsize=1024)
    def get_GEMM_config(M, N, K):
        if not hasattr(get_GEMM_config, "gemm_dict"):
            rows = {prefix + key: {"kernelName": name, "splitK": 0} for key, name in TABLE.items()}
            get_GEMM_config.gemm_dict = rows
            if version != "pin":
                get_GEMM_config.has_gfx = version == "head"
        grain = 16 if M <= 256 else 32 if M <= 1024 else 64 if M <= 4096 else 128
        sizes = M, up(M, grain), 8192 if M > 8192 and N > 4096 else 1 << (M - 1).bit_length()
        rows = (get_GEMM_config.gemm_dict.get((*prefix, size, N, K)) for size in sizes)
        return next(filter(None, rows), None)

    def gemm_a4w4_asm(
        A, B, A_scale, B_scale, out, kernelName, bias=None, alpha=1.0, beta=0.0,
        bpreshuffle=True, log2_k_split=None,
    ):  # fmt: skip
        assert bpreshuffle is True and bias is None and (alpha, beta) == (1.0, 0.0)
        assert log2_k_split == 0, "None lets the pinned heuristic split K"
        if kernelName:
            tile = KERNELS[kernelName]
            whole = tile in ((128, 512), (192, 256), (224, 256), (256, 256))
            assert not (whole and len(B) % tile[1]), "this tile is wrong for this N"
        calls.append(KERNELS.get(kernelName, "heuristic"))
        multiply(A, B, A_scale, B_scale, out)
        return out

    def gemm_a4w4(
        A, B, A_scale, B_scale, bias=None, dtype=torch.bfloat16, alpha=1.0, beta=0.0,
        bpreshuffle=True,
    ):  # fmt: skip
        m, n = len(A), len(B)
        out = torch.empty((up(m, 32), n), dtype=dtype)
        row = get_GEMM_config(m, n, 2 * A.shape[1])
        name, split = (row["kernelName"], row["splitK"]) if row else ("", 0)
        if row and "_ZN" not in name:
            calls.append("composable")
            multiply(A, B, A_scale, B_scale, out)
        else:
            gemm_a4w4_asm(A, B, A_scale, B_scale, out, name, bias, alpha, beta, bpreshuffle, split)
        return out[:m]

    def head_gemm_a4w4(
        A, B, A_scale, B_scale, bias=None, dtype=torch.bfloat16, alpha=1.0, beta=0.0,
        bpreshuffle=True, apreshuffle=False, global_A_scale=None, global_B_scale=None,
    ):  # fmt: skip
        assert not apreshuffle and global_A_scale is None and global_B_scale is None
        return gemm_a4w4(A, B, A_scale, B_scale, bias, dtype, alpha, beta, bpreshuffle)

    if version != "pin":  # kernelName has a default there
        gemm_a4w4_asm.__defaults__ = ("", *gemm_a4w4_asm.__defaults__)
    gemms = {
        "gemm_a4w4": gemm_a4w4 if version == "pin" else head_gemm_a4w4,
        "gemm_a4w4_asm": gemm_a4w4_asm,
    }
    contents = {
        "aiter": {"dtypes": SimpleNamespace(fp4x2=FP4, fp8_e8m0=E8M0), **gemms},
        "aiter.ops.gemm_op_a4w4": {"get_GEMM_config": get_GEMM_config, **gemms},
        "aiter.ops.triton.quant": {"dynamic_mxfp4_quant": dynamic_mxfp4_quant},
        "aiter.utility.fp4_utils": {"e8m0_shuffle": e8m0_shuffle},
        "aiter.jit.utils.chip_info": {"get_cu_num": lambda: cu_num},
    }
    (folder / "ops").mkdir(parents=True)
    (folder / "ops" / "__init__.py").touch()
    for name, members in contents.items():
        module = ModuleType(name)
        module.__spec__ = ModuleSpec(name, None, is_package=True)
        module.__spec__.submodule_search_locations = [str(folder)]
        vars(module).update(members)
        monkeypatch.setitem(sys.modules, name, module)
    return calls
