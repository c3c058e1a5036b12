"""The device that a problem runs on, and what it can do."""

import functools
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Capabilities:
    """Kernels ask for these, and not for a GPU's name."""

    kind: str  # the family, for reports and for strategies
    vendor: str | None = None  # None where none of our kernels runs
    wave_size: int = 32
    shared_bytes: int = 0  # the most that one workgroup can have
    scaled_matrix: bool = False  # multiplies MXFP4 blocks in one instruction
    fp4_conversion: bool = False  # rounds bf16 to FP4 in one instruction
    warpgroup_matrix: bool = False  # has wgmma, and the TMA that feeds it
    dependent_launch: bool = False  # a kernel can start while the one before it ends
    clusters: bool = False  # blocks can reach each other's shared memory
    scaled_rows: int = 0  # the fewest in a left operand that Triton gives to `scaled_matrix`
    mixed_matrix: bool = False  # Triton also gives it FP8 by FP4

    def scales(self, activations: str) -> bool:
        """Whether the scaled instruction multiplies such activations by MXFP4 weights."""
        return {"mxfp4": self.scaled_matrix, "fp8": self.mixed_matrix}.get(activations, False)


_FROM_SM_90 = {"dependent_launch": True, "clusters": True}
_FROM_SM_100 = _FROM_SM_90 | {"scaled_matrix": True}
ARCHITECTURES = {
    "cpu": Capabilities("cpu"),
    "gfx950": Capabilities(
        "gfx950", "amd", 64, 160 << 10, scaled_matrix=True, fp4_conversion=True, mixed_matrix=True
    ),
    "gfx942": Capabilities("gfx942", "amd", 64, 64 << 10),
    "sm_80": Capabilities("nvidia", "nvidia", 32, 163 << 10),
    "sm_86": Capabilities("nvidia", "nvidia", 32, 99 << 10),
    "sm_89": Capabilities("nvidia", "nvidia", 32, 99 << 10),
    "sm_90": Capabilities("hopper", "nvidia", 32, 227 << 10, warpgroup_matrix=True, **_FROM_SM_90),
    "sm_100": Capabilities(
        "nvidia", "nvidia", 32, 227 << 10, scaled_rows=128, mixed_matrix=True, **_FROM_SM_100
    ),
    "sm_120": Capabilities("nvidia", "nvidia", 32, 99 << 10, scaled_rows=16, **_FROM_SM_100),
    # It has sm_120's scaled instruction, which Triton 3.6 does not emit for it.
    "sm_121": Capabilities("nvidia", "nvidia", 32, 99 << 10, **_FROM_SM_90),
}


@dataclass(frozen=True)
class Target:
    device: torch.device
    name: str
    arch: str  # "cpu", "gfx950", "sm_90", ...
    compute_units: int
    is_stand_in: bool = False  # the device is newer than `arch`, and runs only what that has

    @property
    def capabilities(self) -> Capabilities:
        if listed := ARCHITECTURES.get(self.arch):
            return listed
        if not self.arch.startswith("sm_") or int(self.arch[3:]) < 80:
            return Capabilities("unsupported")
        # sm_103 is like sm_100. Any other gets what all of NVIDIA's have.
        return ARCHITECTURES["sm_100" if self.arch[:-1] == "sm_10" else "sm_86"]

    @property
    def kind(self) -> str:
        return self.capabilities.kind


# The task's GPU, for planning and compiling on machines that lack it.
MI355X = Target(torch.device("cuda", 0), "AMD Instinct MI355X", "gfx950", 256)


@functools.cache
def target_of(device: torch.device) -> Target:
    return probe_device(device)


def probe_device(device: torch.device) -> Target:
    if device.type != "cuda":
        return Target(device, device.type, device.type, 0)
    gpu = torch.cuda.get_device_properties(device)
    arch = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return Target(device, gpu.name, arch, gpu.multi_processor_count)
