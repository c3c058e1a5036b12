"""A strict stand-in for aiter, for machines that cannot run it.

It has the signatures, the table lookup and the heuristic of two commits: "pin" (f3be04a12a, the
leaderboard's) and "head" (e4048607a5). It goes wrong where the real kernels go wrong on the
emulator, and records each launch. Its arithmetic shares no code with the package.
"""

import functools
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import torch
from torch.utils._python_dispatch import _disable_current_modes

FP4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()
# In the order of the hash map that the heuristic walks.
TILES = [
    tuple(map(int, tile.split("x")))
    for tile in """96x640 96x384 96x256 96x128 64x896 224x128 128x384 160x256 96x512 160x384 32x128
    128x256 256x256 160x128 128x512 224x256 128x128 256x128 32x1024 64x384 32x512 32x640 32x768
    32x896 32x384 64x1024 32x256 64x128 192x256 64x256 192x128 64x512 64x640 64x768""".split()  # noqa: SIM905
]
UNCHECKED = [(128, 512), (192, 256), (224, 256), (256, 256)]


def mangled(m, n):
    symbol = f"f4gemm_bf16_per1x32Fp4_BpreShuffle_{m}x{n}"
    return f"_ZN5aiter{len(symbol)}{symbol}E"


KERNELS = {mangled(*tile): tile for tile in TILES}
COMPOSABLE = "a4w4_blockscale_256x64x128x128_16x16_16x16_intrawave_v3"
TABLE = {
    (64, 7168, 2048): (mangled(32, 128), 0),
    (256, 3072, 1536): (mangled(32, 128), 0),
    (512, 256, 256): (COMPOSABLE, 0),
    (256, 800, 256): (mangled(192, 256), 0),  # the pinned table has rows like this wrong one
    (512, 512, 256): (mangled(256, 256), 0),  # and like this, which also serves M = 300
    (256, 256, 1024): (mangled(256, 256), 2),  # aiter's tuner can write a split
}


class WroteOutOfBounds(AssertionError):
    pass


def up(value, multiple):
    return -(-value // multiple) * multiple


def heuristic(m, n, units):
    best = None
    for rows, columns in TILES:
        if (rows, columns) == (128, 512) and n % 512:
            continue
        groups = up(m, rows) // rows * (up(n, columns) // columns)
        rounds = up(groups, units) // units
        new = SimpleNamespace(tile=(rows, columns), rounds=rounds, idle=rounds * units - groups)
        new.reuse = rows * columns // (rows + columns)
        ties = best and rounds == best.rounds and (new.idle < best.idle or new.reuse > best.reuse)
        if best is None or rounds < best.rounds or ties:
            best = new
    return best.tile


def scale_offsets(rows, cols):
    r, c = torch.arange(rows)[:, None], torch.arange(cols)
    tile = r // 32 * 32 * up(cols, 8) + c // 8 * 256
    return tile + c % 4 * 64 + r % 16 * 4 + c // 4 % 2 * 2 + r // 16 % 2


def encode(x):
    blocks = x.double().unflatten(1, (-1, 32))
    peak = blocks.abs().amax(dim=2, keepdim=True)
    power = ((peak * 8 / 7).log2() + 1e-9).floor().sub(2).clamp(-127, 127)
    distances = ((blocks.abs() / 2**power)[..., None] - VALUES[:8]).abs()
    nearest = (distances + torch.tensor([0, 1e-9] * 4).double()).argmin(dim=3)  # ties go to even
    codes = (nearest + 8 * blocks.signbit()).flatten(1)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(), (power[..., 0] + 127).byte()


def decode(packed, shuffled_scales):
    codes = torch.stack((packed & 15, packed >> 4), dim=2).flatten(1).long()
    offsets = scale_offsets(len(packed), packed.shape[1] // 16)
    scales = shuffled_scales.view(torch.uint8).flatten()[offsets].double()
    return VALUES[codes] * 2 ** (scales - 127).repeat_interleave(32, dim=1)


def shuffle(scale):
    rows, cols = scale.shape
    shuffled = torch.full((up(rows, 256) * up(cols, 8),), 255, dtype=torch.uint8)  # uninitialised
    shuffled[scale_offsets(rows, cols)] = scale.view(torch.uint8)
    return shuffled.view(-1, up(cols, 8)).view(scale.dtype)


@_disable_current_modes()
def multiply(A, B, A_scale, B_scale, out, tile=None, split=0):
    (m, half), n = A.shape, len(B)
    assert (A.dtype, B.dtype, A_scale.dtype, B_scale.dtype) == (FP4, FP4, E8M0, E8M0)
    assert all(tensor.is_contiguous() for tensor in (A, B, A_scale, B_scale, out))
    assert B.shape == (n, half) and n % 16 == 0
    assert half % 128 == 0, "the kernels would read scale padding"
    assert out.dtype == torch.bfloat16 and out.shape[1] == n and len(out) % 32 == 0
    assert (A_scale.shape, B_scale.shape) == ((up(m, 256), half // 16), (up(n, 256), half // 16))
    r, j = torch.arange(n)[:, None], torch.arange(half)
    b = B.view(torch.uint8).flatten()[r // 16 * 16 * half + j // 16 * 256 + r % 16 * 16 + j % 16]
    a, b = decode(A.view(torch.uint8), A_scale), decode(b, B_scale)
    out.fill_(torch.nan)
    out[:m] = 0
    for part in torch.arange(2 * half).chunk(2**split):  # split sums are added in bf16
        out[:m] += (a[:, part] @ b[:, part].T).bfloat16()
    if tile and n % 32:
        out[:, -16:] = 0  # the last rows of B get no scales
    if tile in UNCHECKED:
        out[1:, : -n % tile[1]] = torch.nan  # columns past N land in the next row
        if len(out) < up(m, tile[0]):
            raise WroteOutOfBounds(f"{tile} wrote {up(m, tile[0])} rows into {len(out)}")


def install(monkeypatch, folder, version, cu_num=256):
    """Put the double in sys.modules. `version` is "pin", "head" or "head without gfx".

    The result lists the launches: "quantize", "copy", "composable", or a tile and who chose it.
    """
    import triton

    launches = []
    prefix = ("gfx950", cu_num) if version == "head" else (cu_num,)
    rounding = object()

    def dynamic_mxfp4_quant(x, scaling_mode="even"):
        launches.append("quantize")
        packed, scales = encode(x)
        return packed, scales.T.contiguous().T  # column-major, as aiter's are

    def e8m0_shuffle(scale):
        launches.extend(["copy", "copy"])
        return shuffle(scale)

    @_disable_current_modes()
    def launch(kernel, a, packed, scales, m, k, function, **options):
        """Stands for the launch of our quantizing kernel, which has tests of its own."""
        assert kernel.__name__ == "quantize_for_aiter_kernel" and function is rounding
        launches.append("quantize")
        codes, plain = encode(a)
        packed[:], scales[:] = codes, shuffle(plain)

    @functools.lru_cache(maxsize=1024)
    def get_GEMM_config(M, N, K):
        if not hasattr(get_GEMM_config, "gemm_dict"):
            get_GEMM_config.gemm_dict = {
                prefix + key: {"kernelName": name, "splitK": split}
                for key, (name, split) in TABLE.items()
            }
            if version != "pin":
                get_GEMM_config.has_gfx = version == "head"
        grain = 16 if M <= 256 else 32 if M <= 1024 else 64 if M <= 4096 else 128
        sizes = M, up(M, grain), 8192 if M > 8192 and N > 4096 else 1 << (M - 1).bit_length()
        rows = (get_GEMM_config.gemm_dict.get((*prefix, size, N, K)) for size in sizes)
        return next(filter(None, rows), None)

    def gemm_a4w4_asm(
        A, B, A_scale, B_scale, out, kernelName, bias=None, alpha=1.0, beta=0.0,
        bpreshuffle=True, log2_k_split=None, chooser="named",
    ):  # fmt: skip
        assert bpreshuffle is True and bias is None and (alpha, beta) == (1.0, 0.0)
        assert log2_k_split is not None, "None lets the pinned heuristic split K"
        tile = KERNELS[kernelName] if kernelName else heuristic(len(A), len(B), cu_num)
        os.write(1, b"[aiter] hipModuleLoad: as its C++ logs to stdout\n")
        launches.append((tile, chooser))
        multiply(A, B, A_scale, B_scale, out, tile, log2_k_split)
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
            launches.append("composable")
            multiply(A, B, A_scale, B_scale, out)
        else:
            options = bias, alpha, beta, bpreshuffle, split, "aiter's"
            gemm_a4w4_asm(A, B, A_scale, B_scale, out, name, *options)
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
    quantizers = {"dynamic_mxfp4_quant": dynamic_mxfp4_quant, "_mxfp4_quant_op": rounding}
    contents = {
        "aiter": {"dtypes": SimpleNamespace(fp4x2=FP4, fp8_e8m0=E8M0), **gemms},
        "aiter.ops.gemm_op_a4w4": {"get_GEMM_config": get_GEMM_config, **gemms},
        "aiter.ops.triton.quant": quantizers,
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
    monkeypatch.setattr(triton.JITFunction, "run", lambda *x, **options: launch(*x, **options))
    return launches
