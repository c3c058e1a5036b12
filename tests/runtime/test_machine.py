"""A machine with an AMD GPU and a torch that cannot use it."""

import pytest
import torch

from mxfp4_mm.runtime import machine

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
