"""Bit for bit with the real aiter, by digests of its outputs on inputs that are built here.

aiter made the digests on the gfx950 emulator, and its commits f3be04a12a and e4048607a5 agree on
them. On a gfx950 that has aiter, the last two tests confirm them again.
"""

import hashlib

import pytest
import torch

from mxfp4_mm import dequantize, gemm, pack_weight, quantize
from mxfp4_mm.backends.aiter.backend import aiter_is_installed
from mxfp4_mm.harness.oracle import exact_activations, exact_gemm
from mxfp4_mm.layouts import shuffle_scales
from tests.helpers import OWN_PATHS

DIGESTS = {
    "bell": "7c4744dac16bf40e56ca62e0",
    "wide": "3ba39178354043d00a8e2072",
    "every value": "b9ead0d53ec86ebacf2ad934",
    "packed": "52bb4c34d95a62842ecf5936",
    (1, 160, 256): "da5c630931d6e706275fe9ec",
    (33, 288, 768): "49ac3192ed7d329439b8a371",
    (70, 160, 2048): "d212b5d3118d6b200fddf21a",
}
real_aiter = pytest.mark.skipif(
    not (torch.version.hip and aiter_is_installed()), reason="needs a gfx950 with aiter"
)


def digest(*tensors):
    data = b"".join(t.contiguous().view(torch.uint8).cpu().numpy().tobytes() for t in tensors)
    return hashlib.sha256(data).hexdigest()[:24]


def noise(name, *shape):
    """Bytes that do not depend on torch's generator."""
    data = hashlib.shake_128(name.encode()).digest(torch.Size(shape).numel())
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).view(shape).long()


def bell(name, rows, k):
    """Nearly normal values on a coarse grid, so that many are ties."""
    return ((noise(name, rows, k, 4).sum(dim=2) - 510) / 128).bfloat16()


def every_finite_value():
    """Each bit pattern among its neighbours, and beside maxima of up to 256 times its size."""
    bits = torch.cat([torch.arange(0x7F60), torch.arange(0x7F60) - 0x8000])
    rows = [bits.view(-1, 32)]
    for step in (0x20, 0x80, 0x100, 0x180, 0x200, 0x280, 0x400):
        blocks = bits.view(-1, 16).repeat(1, 2)
        blocks[:, 31] = ((blocks[:, 0] & 0x7FFF) + step).clamp(max=0x7F5F)
        rows.append(blocks)
    flat = torch.cat(rows).flatten()
    return torch.nn.functional.pad(flat, (0, -len(flat) % 1024)).short().view(torch.bfloat16)


MATRICES = {
    "bell": lambda: bell("x", 48, 320),
    "wide": lambda: (
        bell("x", 96, 32).double() * 2.0 ** (noise("e", 96, 1) % 240 - 120).double()
    ).bfloat16().view(12, 256),
    "every value": lambda: every_finite_value().view(-1, 1024),
}  # fmt: skip
SHAPES = [(1, 160, 256), (33, 288, 768), (70, 160, 2048)]


def product_inputs(m, n, k):
    return bell("a", m, k), bell("b", n, k)


@pytest.mark.parametrize("name", MATRICES)
def test_quantize_and_the_reference_round_as_aiter_does(name):
    x = MATRICES[name]()
    packed, scales = quantize(x)
    assert digest(packed, scales) == DIGESTS[name]
    assert torch.equal(exact_activations(x), dequantize(packed, scales, torch.float64))


def test_pack_weight_shuffles_as_aiter_does():
    assert digest(*pack_weight(MATRICES["bell"]())) == DIGESTS["packed"]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_reference_gives_aiters_product(shape):
    a, b = product_inputs(*shape)
    assert digest(exact_gemm(a, *pack_weight(b))) == DIGESTS[shape]


@pytest.mark.parametrize(("device", "strategy", "backend"), OWN_PATHS)
def test_our_kernels_give_aiters_product(monkeypatch, device, strategy, backend):
    monkeypatch.setenv("MXFP4_BACKEND", backend)
    for shape in SHAPES:
        a, b = (tensor.to(device) for tensor in product_inputs(*shape))
        assert digest(gemm(a, *pack_weight(b), strategy=strategy)) == DIGESTS[shape]


@real_aiter
def test_aiter_gives_these_digests():
    import aiter
    from aiter.ops.shuffle import shuffle_weight
    from aiter.ops.triton.quant import dynamic_mxfp4_quant
    from aiter.utility.fp4_utils import e8m0_shuffle

    def prepare(x):
        packed, scales = dynamic_mxfp4_quant(x.cuda())
        padding = shuffle_scales(torch.zeros_like(scales), fill=1).bool()
        shuffled = e8m0_shuffle(scales).masked_fill(padding, 0)  # aiter leaves it uninitialised
        return packed.view(aiter.dtypes.fp4x2), shuffled.view(aiter.dtypes.fp8_e8m0)

    found = {name: digest(*dynamic_mxfp4_quant(make().cuda())) for name, make in MATRICES.items()}
    packed, scales = prepare(MATRICES["bell"]())
    found["packed"] = digest(shuffle_weight(packed, layout=(16, 16)), scales)
    for shape in SHAPES:
        (a, a_scales), (b, b_scales) = map(prepare, product_inputs(*shape))
        product = aiter.gemm_a4w4(a, shuffle_weight(b, layout=(16, 16)), a_scales, b_scales)
        found[shape] = digest(product)
    assert found == DIGESTS


@real_aiter
@pytest.mark.parametrize("name", ["wide", "every value"])
def test_our_one_launch_gives_aiters_bytes(name):
    from aiter.ops.triton.quant import _mxfp4_quant_op

    from mxfp4_mm.backends.aiter.quantize import quantize_for_aiter

    x = MATRICES[name]()
    packed, scales = quantize(x)
    expected = digest(packed, shuffle_scales(scales))
    assert digest(*quantize_for_aiter(x.cuda(), _mxfp4_quant_op)) == expected
