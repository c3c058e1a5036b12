"""A plug-in with a Triton kernel of its own, for the task's smallest M.

    mxfp4-mm example -o mine.py && export MXFP4_PLUGINS=mine.py
    mxfp4-mm check --strategy narrow      # with no GPU, in Triton's interpreter
    mxfp4-mm inspect --strategy narrow    # compiled for the MI355X, beside our kernel
    mxfp4-mm tune                         # on a GPU, which tries each of its candidates
    mxfp4-mm bundle --strategy 1-16:narrow,fused -o out/submission.py

It is the plainest kernel that quantizes inside the GEMM, so it is a place to start from.
"""

import torch
import triton
import triton.language as tl

from mxfp4_mm import Plan, Problem, Strategy
from mxfp4_mm.backends.triton.format import tl_multiply, tl_quantize, tl_scale_offset

ROWS, LEAST_BLOCK = 16, 256


@triton.jit
def narrow_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    m: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    HAS_FP4: tl.constexpr,
) -> None:
    rows = tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    b_rows = tl.minimum(columns, N - 1)[:, None]  # rows past N repeat the last, and are not stored
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, K, BLOCK):
        a = tl.load(a_ptr + rows * K + start + tl.arange(0, BLOCK), rows < m, other=0)
        a_codes, a_scales = tl_quantize(a, HAS_FP4)
        # docs/format.md has the offsets of the shuffled layout.
        pairs = start // 2 + tl.arange(0, BLOCK // 2)
        offsets = b_rows // 16 * 8 * K + pairs // 16 * 256 + b_rows % 16 * 16 + pairs % 16
        blocks = start // 32 + tl.arange(0, BLOCK // 32)
        b_scales = tl.load(scale_ptr + tl_scale_offset(b_rows, blocks, K))
        total = tl_multiply(a_codes, a_scales, tl.load(b_ptr + offsets), b_scales, total, HAS_FP4)
    tl.store(out_ptr + rows * N + columns, total.to(tl.bfloat16), (rows < m) & (columns < N))


def refusal(problem: Problem) -> str | None:
    m, _, k = problem.shape
    if problem.target.capabilities.vendor is None:
        return f"it needs a GPU that Triton serves, got {problem.target.arch}"
    if m > ROWS or k % LEAST_BLOCK:
        return f"it takes M up to {ROWS}, and K in multiples of {LEAST_BLOCK}"
    return None


def candidates(problem: Problem) -> list[dict[str, int]]:
    """What `tune` tries. Until it has, `plan` gets the first."""
    blocks = [block for block in (LEAST_BLOCK, 512) if problem.shape.k % block == 0]
    return [{"columns": columns, "block": block} for columns in (64, 32, 16) for block in blocks]


def plan(problem: Problem, config: dict[str, int]) -> Plan:
    columns, block = config["columns"], config["block"]
    (m, n, k), gpu = problem.shape, problem.target.capabilities
    has_fp4 = gpu.fp4_conversion and gpu.scaled_matrix
    options = {"matrix_instr_nonkdim": 16} if gpu.vendor == "amd" else {}

    def run(a: torch.Tensor, b_shuffle: torch.Tensor, b_scale_sh: torch.Tensor) -> torch.Tensor:
        out = a.new_empty((m, n))
        narrow_kernel[(triton.cdiv(n, columns),)](
            a, b_shuffle, b_scale_sh, out, m, n, k, ROWS, columns, block, has_fp4, **options
        )
        return out

    return Plan("narrow", "triton", f"{ROWS}x{columns}x{block}", run)


NARROW = Strategy(
    "narrow", "one plain Triton kernel for M up to 16", refusal, plan, candidates=candidates
)
