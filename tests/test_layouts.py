import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mxfp4_mm.errors import InputError
from mxfp4_mm.layouts import (
    pack_weight,
    shuffle_scales,
    shuffle_weight,
    unshuffle_scales,
    unshuffle_weight,
)


def random_bytes(rows, cols):
    generator = torch.Generator().manual_seed(rows * cols)
    return torch.randint(0, 256, (rows, cols), dtype=torch.uint8, generator=generator)


def test_shuffles_give_aiters_bytes(golden):
    for name, case in golden("layout").items():
        assert torch.equal(shuffle_scales(case["scale"]), case["scale_sh"]), name
        assert torch.equal(shuffle_scales(case["scale"], 255) == 255, case["scale_pad"]), name
        assert torch.equal(unshuffle_scales(case["scale_sh"], *case["scale"].shape), case["scale"])
        if "w" in case:
            assert torch.equal(shuffle_weight(case["w"]), case["w_sh"]), name
            assert torch.equal(unshuffle_weight(case["w_sh"]), case["w"]), name


def test_pack_weight_gives_the_tasks_inputs(golden):
    for name, case in golden("gemm").items():
        b_shuffle, b_scale_sh = pack_weight(case["B"])
        assert torch.equal(b_shuffle, case["B_shuffle"]), name
        assert torch.equal(b_scale_sh.masked_fill(case["B_scale_pad"], 255), case["B_scale_sh"])


@given(groups=st.integers(1, 5), steps=st.integers(1, 9))
def test_weight_bytes_land_at_the_documented_offset(groups, steps):
    k = 64 * steps
    packed = random_bytes(16 * groups, k // 2)
    n, j = torch.arange(16 * groups)[:, None], torch.arange(k // 2)
    offset = (n // 16) * 8 * k + (j // 16) * 256 + (n % 16) * 16 + j % 16
    assert torch.equal(shuffle_weight(packed).flatten()[offset], packed)
    assert torch.equal(unshuffle_weight(shuffle_weight(packed)), packed)


@given(rows=st.integers(1, 300), cols=st.integers(1, 20))
def test_scales_land_at_the_documented_offset(rows, cols):
    scales = random_bytes(rows, cols)
    shuffled = shuffle_scales(scales, fill=255)
    r, c, p = torch.arange(rows)[:, None], torch.arange(cols), shuffled.shape[1]
    tile = (r // 32) * 32 * p + (c // 8) * 256
    offset = tile + (c % 4) * 64 + (r % 16) * 4 + (c // 4 % 2) * 2 + r // 16 % 2
    assert torch.equal(shuffled.flatten()[offset], scales)
    assert torch.equal(unshuffle_scales(shuffled, rows, cols), scales)


@pytest.mark.parametrize(
    ("shape", "message"),
    [((24, 64), "multiple of 16, got N = 24"), ((16, 96), "got K = 96"), ((64,), "2 dimensions")],
)
def test_pack_weight_names_a_bad_shape(shape, message):
    with pytest.raises(InputError, match=f"w: .*{message}"):
        pack_weight(torch.zeros(shape, dtype=torch.bfloat16))
