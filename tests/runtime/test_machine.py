"""An AMD GPU that torch cannot use, and an NVIDIA GPU that stands in for an older one."""

import pytest
import torch

from mxfp4_mm import InputError, UnsupportedError
from mxfp4_mm.runtime import machine
from mxfp4_mm.runtime.variables import current_settings
from mxfp4_mm.target import ARCHITECTURES, Target

CHECK = "check", "--shape", "4x32x256"


@pytest.fixture
def amd_gpu(monkeypatch, tmp_path):
    def install(version):
        (tmp_path / "kfd").touch()
        for node, number in enumerate((0, version)):  # the first node is the CPU
            (tmp_path / str(node)).mkdir()
            (tmp_path / str(node) / "properties").write_text(f"a 1\ngfx_target_version {number}\n")

    monkeypatch.setattr(machine, "_AMD_DRIVER", tmp_path / "kfd")
    monkeypatch.setattr(machine, "_AMD_NODES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "hip", None)
    for name in ("HIP", "ROCR", "CUDA"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
    return install


@pytest.mark.parametrize(("version", "arch"), [(90500, "gfx950"), (90402, "gfx942")])
def test_check_does_not_pass_on_the_cpu_instead(cli, amd_gpu, monkeypatch, version, arch):
    amd_gpu(version)
    code, out, err = cli(*CHECK)
    assert (code, out) == (2, "") and f"AMD GPU ({arch})" in err and "not a ROCm build" in err
    monkeypatch.setattr(torch.version, "hip", "7.1")
    assert "permissions of /dev/kfd" in cli(*CHECK)[2]
    monkeypatch.setenv("MXFP4_BACKEND", "torch")
    assert cli(*CHECK)[0] == 0


def test_a_laptops_graphics_cost_only_a_warning(cli, amd_gpu):
    amd_gpu(90012)
    code, _, err = cli(*CHECK)
    assert code == 0 and "warning: this machine has an AMD GPU (gfx90c)" in err


def target_when(monkeypatch, own, named):
    gpu = Target(torch.device("cuda", 0), "GPU", own, 132)
    monkeypatch.setattr(machine, "target_of", lambda device: gpu)
    monkeypatch.setenv("MXFP4_ARCH", named)
    return machine.target_under(current_settings(), gpu.device)


@pytest.mark.parametrize(("named", "kib"), [("sm_80", 163), (" SM_86", 99)])
def test_a_stand_in_has_only_what_the_older_gpu_has(monkeypatch, named, kib):
    target = target_when(monkeypatch, "sm_90", named)
    gpu = target.capabilities
    assert target.is_stand_in and target.name == f"GPU as {target.arch}"
    assert gpu.shared_bytes == kib * 1024
    assert not (gpu.warpgroup_matrix or gpu.dependent_launch or gpu.clusters)
    assert not target_when(monkeypatch, target.arch, named).is_stand_in


@pytest.mark.parametrize(
    ("own", "named", "error", "cause"),
    [
        ("sm_80", "sm_86", UnsupportedError, "a newer NVIDIA GPU, got sm_80"),
        ("gfx950", "sm_80", UnsupportedError, "a newer NVIDIA GPU, got gfx950"),
        ("sm_120", "sm_80", UnsupportedError, "sm_120 has less shared memory"),
        ("sm_100", "sm_90", InputError, "expected one of sm_80, sm_86, sm_89"),
    ],
)
def test_a_gpu_that_cannot_stand_in_is_refused(monkeypatch, own, named, error, cause):
    with pytest.raises(error, match=cause):
        target_when(monkeypatch, own, named)


@pytest.mark.parametrize(
    ("arch", "row"),
    [("sm_87", "sm_86"), ("sm_103", "sm_100"), ("sm_130", "sm_86")],
)
def test_an_unlisted_gpu_gets_a_row_that_it_can_run(arch, row):
    assert Target(torch.device("cuda"), "", arch, 1).capabilities == ARCHITECTURES[row]
