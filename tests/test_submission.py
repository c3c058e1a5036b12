"""custom_kernel against ref_kernel, with the strategy that MXFP4_STRATEGY names."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from mxfp4_mm import InputError
from mxfp4_mm.harness.compare import compare
from mxfp4_mm.problem import Problem
from mxfp4_mm.runtime.machine import default_device
from mxfp4_mm.runtime.variables import current_settings
from mxfp4_mm.shapes import TASK_SEEDS
from mxfp4_mm.strategies.registry import strategy_named
from mxfp4_mm.target import target_of
from reference import check_implementation, generate_input, ref_kernel
from submission import custom_kernel
from tests.conftest import ROOT


@pytest.fixture
def selected(users_environment, shape):
    settings = current_settings()
    problem = Problem(shape, target_of(default_device()), settings)
    if reason := strategy_named(settings.strategy).refusal(problem):
        pytest.fail(f"{settings.strategy} cannot run {shape} here: {reason}", pytrace=False)


@pytest.mark.parametrize(("shape", "seed"), TASK_SEEDS.items(), ids=map(str, TASK_SEEDS))
def test_task_shape(selected, shape, seed):
    data = generate_input(*shape, seed)
    output = custom_kernel(data)
    passed, message = check_implementation(data, output)
    assert passed, message
    assert output.is_contiguous()


def test_inputs_are_seeded_with_a_drawn_first():
    a, b, *_ = generate_input(2, 16, 64, 7)
    generator = torch.Generator(a.device).manual_seed(7)
    for tensor in (a, b):
        again = torch.randn(tensor.shape, dtype=a.dtype, device=a.device, generator=generator)
        assert torch.equal(tensor, again)


def test_ref_kernel_gives_the_golden_results(golden):
    for name, case in golden("gemm").items():
        data = [case[field] for field in ("A", "B", "B_q", "B_shuffle", "B_scale_sh")]
        assert torch.equal(ref_kernel(data), case["C"]), name


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda c: c[:1], "expected shape"),
        (lambda c: c.float(), "expected dtype"),
        (lambda c: None, "expected a tensor"),
        (lambda c: c.put(c.new_tensor(37).long(), c.new_tensor(torch.nan)), "at (1, 5): got nan"),
        (
            lambda c: c.put(c.new_tensor(37).long(), c[1, 5] * 1.03 + c[1, 5].sign() * 0.03),
            "1 of 128",
        ),
    ],
)
def test_the_checker_fails_what_is_wrong(spoil, message):
    data = generate_input(4, 32, 256, 0)
    passed, said = check_implementation(data, spoil(ref_kernel(data)))
    assert not passed
    assert message in said


@pytest.mark.parametrize(
    ("expected", "inside", "outside"), [(0, 0.0097, 0.0103), (100, 101, 101.5), (-2, -2.02, -2.04)]
)
def test_the_tolerance_is_one_percent_plus_one_hundredth(expected, inside, outside):
    wanted, close, far = torch.tensor([[expected], [inside], [outside]]).bfloat16()
    assert compare(close, wanted).passed and not compare(far, wanted).passed


def test_custom_kernel_names_bad_data():
    data = generate_input(4, 32, 64, 0)
    with pytest.raises(InputError, match=r"data: expected .* got 4 items"):
        custom_kernel(data[:4])
    with pytest.raises(InputError, match="a: expected 2 dimensions"):
        custom_kernel((data[0][None], *data[1:]))


def test_uploading_this_file_by_mistake_says_to_bundle(tmp_path):
    shutil.copy(ROOT / "submission.py", tmp_path)
    command = [sys.executable, "-I", "-S", "submission.py"]  # no installed packages
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "mxfp4-mm bundle -o" in done.stderr


@pytest.mark.parametrize(("first", "flag"), [("os", "1"), ("os, torch", "None")])
def test_importing_is_light_and_sets_the_hip_flag_only_in_time(first, flag):
    script = f"""
import {first}, sys, submission, torch
print(os.environ.get("HIP_FORCE_DEV_KERNARG"), torch.cuda.is_initialized())
print([name for name in ("triton", "aiter", "transformers") if name in sys.modules])
"""
    env = {name: value for name, value in os.environ.items() if name != "HIP_FORCE_DEV_KERNARG"}
    said = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=env, text=True)
    assert said.split() == [flag, "False", "[]"]
