"""What kind of device a tensor is on."""

import functools
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Target:
    device: torch.device
    name: str
    arch: str  # "cpu", "gfx950", "sm_90", ...
    compute_units: int

    @property
    def kind(self) -> str:
        """One of "cpu", "gfx950", "hopper", "nvidia" (any other from Ampere on), "unsupported"."""
        if self.arch in ("cpu", "gfx950"):
            return self.arch
        if self.arch == "sm_90":
            return "hopper"
        is_recent_nvidia = self.arch.startswith("sm_") and int(self.arch[3:]) >= 80
        return "nvidia" if is_recent_nvidia else "unsupported"


@functools.cache
def target_of(device: torch.device) -> Target:
    return probe_device(device)


def probe_device(device: torch.device) -> Target:
    if device.type != "cuda":
        return Target(device, device.type, device.type, 0)
    gpu = torch.cuda.get_device_properties(device)
    arch = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return Target(device, gpu.name, arch, gpu.multi_processor_count)
