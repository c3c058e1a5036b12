import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mxfp4_mm.errors import InputError
from mxfp4_mm.format import dequantize
from mxfp4_mm.harness.oracle import exact_weights
from mxfp4_mm.layouts import (
    pack_weight,
    shuffle_scales,
    shuffle_weight,
    unpack_weight,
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


@given(groups=st.integers(1, 20), steps=st.integers(1, 9))
def test_the_reference_and_the_inverses_find_every_value_where_it_was_put(groups, steps):
    packed, scales = (
        random_bytes(16 * groups, 32 * steps),
        random_bytes(16 * groups, 2 * steps) // 2,
    )
    weight = shuffle_weight(packed), shuffle_scales(scales, fill=255)
    values = exact_weights(*weight, range(len(packed)))
    assert torch.equal(values, dequantize(packed, scales, torch.float64))
    assert all(map(torch.equal, unpack_weight(*weight), (packed, scales)))


@pytest.mark.parametrize(
    ("shape", "message"),
    [((24, 64), "multiple of 16, got N = 24"), ((16, 96), "got K = 96"), ((64,), "2 dimensions")],
)
def test_pack_weight_names_a_bad_shape(shape, message):
    with pytest.raises(InputError, match=f"w: .*{message}"):
        pack_weight(torch.zeros(shape, dtype=torch.bfloat16))
