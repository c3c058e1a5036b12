"""Facts about a compiled kernel, read from AMD's assembly or from NVIDIA's binary."""

import math
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from mxfp4_mm.errors import UnsupportedError
from mxfp4_mm.target import Target

_PEAK_MHZ = {"gfx950": 2400, "gfx942": 2100}
_SIMDS = 4  # in a compute unit
_CYCLES = 4  # to issue one vector instruction for a wave of 64
_INSTRUCTION = r"^\s+((?:[sv]|ds|buffer|global|flat|scratch)_[^;\n]*)"


def number_after(label: str, text: str) -> int:
    match = re.search(rf"{re.escape(label)}\s*(\d+)", text)
    if match is None:
        raise UnsupportedError(f"this Triton's assembly does not state {label!r}")
    return int(match[1])


def assembly_instructions(text: str) -> list[str]:
    """Every instruction of the kernel, in order, without the `s_nop` that only marks time."""
    lines = re.findall(_INSTRUCTION, text.partition(".Lfunc_end0")[0], re.MULTILINE)
    return [line.strip() for line in lines if not line.startswith("s_nop")]


def _count(instructions: list[str], *prefixes: str) -> int:
    return sum(instruction.startswith(prefixes) for instruction in instructions)


def main_loop(assembly: str) -> list[str]:
    """The loop with the most MFMAs, or the whole kernel if no loop has one."""
    starts = {label[1]: label.end() for label in re.finditer(r"(?m)^(\.LBB\w+):", assembly)}
    branches = re.finditer(r"(?m)^\s+s_c?branch\w*\s+(\.LBB\w+)", assembly)
    loops = [assembly_instructions(assembly[starts[each[1]] : each.start()]) for each in branches]
    loops = [loop for loop in loops if _count(loop, "v_mfma")]  # a forward branch gave nothing
    return max(
        loops, key=lambda loop: _count(loop, "v_mfma"), default=assembly_instructions(assembly)
    )


def issue_floor(assembly: str, waves: int, products: float, target: Target) -> float:
    """Microseconds that the busiest SIMD needs just to issue the main loop's vector instructions.

    The trips of the loop follow from the `products` that its MFMAs have to compute.
    """
    loop = main_loop(assembly)
    tiles = re.findall(r"v_mfma\w*?_(\d+)x(\d+)x(\d+)", "\n".join(loop))
    per_trip = waves * sum(math.prod(map(int, tile)) for tile in tiles)
    trips = max(products / per_trip, 1) if per_trip else 1
    issued = (_count(loop, "v_") - len(tiles)) * math.ceil(waves / (_SIMDS * target.compute_units))
    return round(trips * issued * _CYCLES / _PEAK_MHZ[target.arch], 2)


def _amd_facts(kernel: Any) -> dict[str, Any]:
    assembly = kernel.asm["amdgcn"]
    code = assembly_instructions(assembly)
    return {
        "vgprs": number_after(".vgpr_count:", assembly),
        "spills": sum(number_after(f".{kind}gpr_spill_count:", assembly) for kind in "sv"),
        "instructions": len(code),
        "matrix_instructions": _count(code, "v_mfma"),
        "scaled_mfma": _count(code, "v_mfma_scale_"),
        "fp4_converts": _count(code, "v_cvt_scalef32_pk_fp4_"),
        "barriers": _count(code, "s_barrier"),
        "occupancy": number_after("; Occupancy:", assembly),
    }


def _nvidia_facts(kernel: Any) -> dict[str, Any]:
    import triton

    with tempfile.TemporaryDirectory() as folder:
        (binary := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", binary]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?(?!NOP)([A-Z][\w.]*)", text)
    registers = number_after("REG:", text)
    products = [name for name in code if "MMA" in name.split(".")[0]]
    return {
        "vgprs": registers,
        "spills": number_after("STACK:", text) // 4,
        "instructions": len(code),
        "matrix_instructions": len(products),
        "scaled_mfma": len(products) * ("block_scale" in kernel.asm["ptx"]),
        "fp4_converts": 0,
        "barriers": _count(code, "BAR"),
        "occupancy": min(64 // math.ceil(registers / 8), 16),  # of 512 registers a lane, in eights
    }


def kernel_facts(kernel: Any, target: Target) -> dict[str, Any]:
    gpu, lds_bytes = target.capabilities, kernel.metadata.shared
    facts = (_amd_facts if gpu.vendor == "amd" else _nvidia_facts)(kernel)
    # In waves for each SIMD. The compiler's figure does not know Triton's LDS.
    by_lds = gpu.shared_bytes // max(lds_bytes, 1) * kernel.metadata.num_warps
    occupancy = min(facts["occupancy"], math.ceil(by_lds / _SIMDS))
    return facts | {"lds_bytes": lds_bytes, "occupancy": occupancy}


def argument_slots(kernel: Any) -> tuple[list[tuple[int, int]], int]:
    """The offset and the size of each argument, and the bytes of all."""
    if "amdgcn" in kernel.asm:
        assembly = kernel.asm["amdgcn"]
        pattern = r"\.offset:\s+(\d+)\s+\.size:\s+(\d+)\s+\.value_kind:\s+(?!hidden)\w"
        slots = [(int(offset), int(size)) for offset, size in re.findall(pattern, assembly)]
        return slots, number_after(".kernarg_segment_size:", assembly)
    slots, end = [], 0
    for bits in re.findall(r"(?m)^\s+\.param \.[a-z](\d+) .*_param_\d+", kernel.asm["ptx"]):
        size = int(bits) // 8
        slots.append((end + -end % size, size))
        end = sum(slots[-1])
    return slots, end
