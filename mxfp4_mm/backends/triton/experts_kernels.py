"""The kernels around the experts' two products: sorting rows, the gate, and the weighted sum.

A pair is one choice of one token, and its place is its row once the pairs are sorted by expert.
No kernel is compiled for a number of tokens or of choices, and none uses atomics.
"""

import triton
import triton.language as tl


@triton.jit
def _tl_follow_previous_kernel(OVERLAP: tl.constexpr) -> None:
    """With programmatic dependent launch, no memory may be touched before this."""
    if OVERLAP:  # spelled out, since a Triton that was built for AMD alone has no `extra.cuda`
        code: tl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0"
        tl.inline_asm_elementwise(code, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def _tl_bins(
    index_ptr: tl.tensor, pair: tl.tensor, pairs: tl.tensor, EXPERTS: tl.constexpr
) -> tl.tensor:
    """Each pair's expert. Those that name none, or lie past the end, share one last bin."""
    index = tl.load(index_ptr + pair, pair < pairs, other=EXPERTS)
    return tl.where((index >= 0) & (index < EXPERTS), index, EXPERTS).to(tl.int32)


@triton.jit
def _tl_row_and_columns(WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    PIECES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    return tl.program_id(0) // PIECES, tl.program_id(0) % PIECES * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit(do_not_specialize=["pairs"])
def place_pairs_kernel(
    index_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    places_ptr: tl.tensor,
    pairs: tl.tensor,
    EXPERTS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A stable counting sort. A program counts the pairs before its bin, then numbers its own."""
    _tl_follow_previous_kernel(OVERLAP)
    own, before = tl.program_id(0), tl.zeros((STEP,), tl.int32)
    for first in range(0, pairs, STEP):
        pair = first + tl.arange(0, STEP)
        before += (_tl_bins(index_ptr, pair, pairs, EXPERTS) < own).to(tl.int32)
    start = tl.sum(before)
    end = start
    for first in range(0, pairs, STEP):
        pair = first + tl.arange(0, STEP)
        is_ours = (_tl_bins(index_ptr, pair, pairs, EXPERTS) == own) & (pair < pairs)
        tl.store(places_ptr + pair, end - 1 + tl.cumsum(is_ours.to(tl.int32), 0), is_ours)
        end += tl.sum(is_ours.to(tl.int32))
    tl.store(ends_ptr + own, end, own < EXPERTS)


@triton.jit(do_not_specialize=["pairs", "choices"])
def route_pairs_kernel(
    index_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    places_ptr: tl.tensor,
    pairs: tl.tensor,
    choices: tl.tensor,
    EXPERTS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The same, but the ends are followed by the token of each place.

    A bin's pairs are in the order of their remainders by STEP, so that threads meet only once.
    """
    _tl_follow_previous_kernel(OVERLAP)
    own, lanes, steps = tl.program_id(0), tl.arange(0, STEP), tl.cdiv(pairs, STEP)
    before, ours = tl.zeros((STEP,), tl.int32), tl.zeros((STEP,), tl.int32)
    for step in range(own, own + steps):  # Programs begin apart, and fetch for each other.
        pair = step % steps * STEP + lanes
        bins = _tl_bins(index_ptr, pair, pairs, EXPERTS)
        before += (bins < own).to(tl.int32)
        ours += ((bins == own) & (pair < pairs)).to(tl.int32)
    start = tl.sum(before)
    end, place = start + tl.sum(ours), start + tl.cumsum(ours, 0) - ours
    for first in range(0, pairs, STEP):
        pair = first + lanes
        is_ours = (_tl_bins(index_ptr, pair, pairs, EXPERTS) == own) & (pair < pairs)
        tl.store(ends_ptr + EXPERTS + place, pair, is_ours)
        place += is_ours.to(tl.int32)
    OWN_PAIRS: tl.constexpr = 256  # The rest is slow, so it is done for the program's own alone.
    tl.debug_barrier()
    for first in range(start, end, OWN_PAIRS):
        places = first + tl.arange(0, OWN_PAIRS)
        found = tl.load(ends_ptr + EXPERTS + places, places < end, other=0)
        tl.debug_barrier()  # since several warps may load one place
        tl.store(places_ptr + found, places, places < end)
        tl.store(ends_ptr + EXPERTS + places, found // choices, places < end)
    tl.store(ends_ptr + own, end, own < EXPERTS)


@triton.jit(do_not_specialize=["tokens", "choices"])
def spread_rows_kernel(
    x_ptr: tl.tensor,
    index_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    places_ptr: tl.tensor,
    tokens: tl.tensor,
    choices: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHOICES: tl.constexpr,
    FEW: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Copy a piece of one token's row to the place of each of its pairs.

    If FEW is 0, the places are read. Otherwise there are at most FEW pairs, and this is the sort
    too: a pair's place is the number of pairs that come before it, and each program past the last
    token finds the ends of CHOICES experts.
    """
    _tl_follow_previous_kernel(OVERLAP)
    token, columns = _tl_row_and_columns(WIDTH, COLUMNS)
    PIECES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    if FEW:
        bins = _tl_bins(index_ptr, tl.arange(0, FEW), tokens * choices, EXPERTS)
        if token >= tokens:
            expert = (tl.program_id(0) - tokens * PIECES) * CHOICES + tl.arange(0, CHOICES)
            ends = tl.sum((bins[None, :] <= expert[:, None]).to(tl.int32), 1)
            tl.store(ends_ptr + expert, ends, expert < EXPERTS)
            return
    x = tl.load(x_ptr + token.to(tl.int64) * WIDTH + columns, columns < WIDTH)
    last = (token + 1) * choices
    for first in range(token * choices, last, CHOICES):
        pair = first + tl.arange(0, CHOICES)
        if FEW:
            keys = _tl_bins(index_ptr, pair, last, EXPERTS) * FEW + pair
            is_before = (bins * FEW + tl.arange(0, FEW))[None, :] < keys[:, None]
            places = tl.sum(is_before.to(tl.int32), 1)
            tl.store(places_ptr + pair, places, (pair < last) & (tl.program_id(0) % PIECES == 0))
        else:
            places = tl.load(places_ptr + pair, pair < last, other=0)
        tl.store(
            rows_ptr + places.to(tl.int64)[:, None] * WIDTH + columns[None, :],
            x[None, :].broadcast_to(CHOICES, COLUMNS),
            (pair < last)[:, None] & (columns < WIDTH)[None, :],
        )


@triton.jit
def swiglu_kernel(
    rows_ptr: tl.tensor,
    out_ptr: tl.tensor,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A piece of one row of `out`, which has WIDTH columns. LIMIT is None where there is none."""
    _tl_follow_previous_kernel(OVERLAP)
    row, columns = _tl_row_and_columns(WIDTH, COLUMNS)
    rows_ptr += row.to(tl.int64) * (2 * WIDTH)
    if INTERLEAVED:
        _, both = _tl_row_and_columns(2 * WIDTH, 2 * COLUMNS)
        gate, up = tl.load(rows_ptr + both, both < 2 * WIDTH).reshape(COLUMNS, 2).split()
    else:
        gate = tl.load(rows_ptr + columns, columns < WIDTH)
        up = tl.load(rows_ptr + WIDTH + columns, columns < WIDTH)
    gate, up = gate.to(tl.float32), up.to(tl.float32)
    if LIMIT is not None:  # written so that NaN stays NaN
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    y = gate / (1 + tl.exp(-ALPHA * gate)) * (up + SHIFT)
    out_ptr += row.to(tl.int64) * WIDTH
    tl.store(out_ptr + columns, y.to(out_ptr.dtype.element_ty), columns < WIDTH)


@triton.jit(do_not_specialize=["choices"])
def sum_rows_kernel(
    rows_ptr: tl.tensor,
    places_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    out_ptr: tl.tensor,
    choices: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHOICES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A piece of one token's result: the weighted sum of its pairs' rows, in float32."""
    _tl_follow_previous_kernel(OVERLAP)
    token, columns = _tl_row_and_columns(WIDTH, COLUMNS)
    total, last = tl.zeros((COLUMNS,), tl.float32), (token + 1) * choices
    end = tl.load(ends_ptr + EXPERTS - 1)  # rows from here on have no expert
    for first in range(token * choices, last, CHOICES):
        pair = (first + tl.arange(0, CHOICES))[:, None]
        places = tl.load(places_ptr + pair, pair < last, other=-1).to(tl.int64)
        weights = tl.load(weights_ptr + pair, pair < last, other=0.0).to(tl.float32)
        is_routed = (places >= 0) & (places < end)
        weights, inside = tl.where(is_routed, weights, 0.0), is_routed & (columns < WIDTH)[None, :]
        rows = tl.load(rows_ptr + places * WIDTH + columns[None, :], inside, other=0.0)
        total += tl.sum(rows.to(tl.float32) * weights, 0)
    out_ptr += token.to(tl.int64) * WIDTH
    tl.store(out_ptr + columns, total.to(out_ptr.dtype.element_ty), columns < WIDTH)
