"""The mended interpreter computes what a GPU would, or says that it cannot."""

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

from mxfp4_mm.backends.triton.absent import AbsentGpu
from mxfp4_mm.backends.triton.interpreter import NotInterpretedError, interpret
from mxfp4_mm.errors import InputError
from mxfp4_mm.format import quantize
from mxfp4_mm.target import MI355X

X = torch.randn(16, 32, generator=torch.Generator().manual_seed(0)).bfloat16()


@triton.jit
def kernel(x_ptr, out_ptr, CASE: tl.constexpr):
    at = tl.arange(0, 16)[:, None] * 32 + tl.arange(0, 32)
    x = tl.load(x_ptr + at)
    if CASE == "arithmetic":
        y = tl.where(x < -x * x, x * x - x, x + tl.full((1, 1), 0.3, tl.bfloat16))
    elif CASE == "casts":
        y = (x.to(tl.float32) * 1.37).to(tl.bfloat16) + (at - 300).to(tl.bfloat16)
    elif CASE == "to integers":
        y = x.to(tl.int32)
    elif CASE == "dot":
        y = tl.dot(tl.dot(x, x.T).to(tl.bfloat16), x)
    elif CASE == "stray load":
        y = tl.load(x_ptr + at - 32)
    elif CASE == "stray store":
        y, at = x, at + 1
    elif CASE == "sum":
        y = tl.sum(x, 1, keep_dims=True)
    elif CASE == "fp8":
        y = x.to(tl.float8e4nv).to(tl.float32)
    elif CASE == "truncation":
        y = x.to(tl.float32).to(tl.bfloat16, fp_downcast_rounding="rtz")
    elif CASE == "atomic":
        y = tl.atomic_add(x_ptr + at, x)
    elif CASE == "assembly":
        y = tl.inline_asm_elementwise("v_not_b32 $0, $1", "=v,v", [at], tl.int32, True, 1)
    tl.store(out_ptr + at, y)


def interpreted(case):
    out = torch.zeros(16, 32)
    interpret(kernel, (1, 1, 1), {"x_ptr": X.clone(), "out_ptr": out, "CASE": case})
    return out


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("arithmetic", torch.where(X < -X * X, X * X - X, X + torch.tensor(0.3).bfloat16())),
        (
            "casts",
            (X.float() * 1.37).bfloat16() + (torch.arange(512).view(16, 32) - 300).bfloat16(),
        ),
        ("to integers", X.int()),
        ("dot", (X.float() @ X.float().T).bfloat16().float() @ X.float()),
        ("stray load", torch.cat([torch.full((1, 32), torch.nan), X[:-1]])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_computes_as_a_gpu_does(case, expected):
    torch.testing.assert_close(interpreted(case), expected.float(), equal_nan=True)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("sum", "reduce or scan bf16"),
        ("fp8", "FP8"),
        ("truncation", "only to the nearest"),
        ("atomic", "atomics on bf16"),
        ("assembly", "v_not_b32"),
    ],
)
def test_it_refuses_what_it_would_get_wrong(case, cause):
    with pytest.raises(NotInterpretedError, match=cause):
        interpreted(case)


def test_a_stray_store_is_the_kernels_fault():
    with pytest.raises(InputError, match="kernel stores outside"):
        interpreted("stray store")


@triton.jit
def convert_kernel(x_ptr, divisor_ptr, out_ptr):
    at = tl.arange(0, 256)
    pair = [tl.load(x_ptr + 2 * at), tl.load(x_ptr + 2 * at + 1), tl.load(divisor_ptr + at // 16)]
    text: tl.constexpr = "v_cvt_scalef32_pk_fp4_f32 $0, $1, $2, $3 op_sel:[0,0,0,1]"
    word = tl.inline_asm_elementwise(text, "=v,v,v,v", pair, tl.uint32, True, 1)
    tl.store(out_ptr + at, (word >> 16).to(tl.uint8))


def test_the_fp4_conversion_rounds_ties_to_even_and_saturates():
    x = torch.cat([torch.arange(-31, 33).view(2, 32).clamp(-27, 27) / 4, X[2:]])
    (codes, scales), out = quantize(x.bfloat16()), torch.zeros(16, 16, dtype=torch.uint8)
    given = {"x_ptr": x, "divisor_ptr": torch.exp2(scales - 127.0), "out_ptr": out}
    interpret(convert_kernel, (1, 1, 1), given)
    assert torch.equal(out, codes)


def test_a_claimed_gpu_leaves_torch_and_triton_as_they_were():
    def state():
        return torch.cuda.is_available(), torch.version.hip, X.device, tl.load, tl.core.load

    before = state()
    with AbsentGpu(MI355X, interprets=True).claimed():
        x, out = X.to("cuda:0"), torch.empty(16, 32, device=torch.device("cuda"))
        assert x.is_cuda and x.device == out.device and out.isnan().all()
        kernel[lambda named: [len(named["CASE"]) - 10]](x, out, "to integers")
    assert torch.equal(out, X.int().float()) and state() == before
