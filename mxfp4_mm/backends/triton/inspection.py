"""Compile the fused kernel for an AMD GPU without the GPU, and read facts from its assembly."""

import json
import math
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from mxfp4_mm.backends.base import is_installed
from mxfp4_mm.backends.triton.config import FusedConfig
from mxfp4_mm.errors import UnsupportedError
from mxfp4_mm.files import write_atomically
from mxfp4_mm.shapes import Shape
from mxfp4_mm.target import MI355X, Target

if TYPE_CHECKING:
    from mxfp4_mm.backends.triton.plan import TritonLaunch, TritonPlan

_POINTER_TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.uint8: "*u8"}


@dataclass(frozen=True)
class Inspection:
    shape: Shape
    config: FusedConfig
    target: Target
    plan: "TritonPlan"
    kernels: list[Any]  # Triton's compiled kernel for each launch


def compile_launch(plan: "TritonPlan", launch: "TritonLaunch", target: Target) -> Any:
    """Compile one launch for `target`, specialised as Triton would for aligned tensors."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    if triton.knobs.runtime.interpret:
        raise UnsupportedError("compiling needs TRITON_INTERPRET to be unset")
    is_amd = target.capabilities.vendor == "amd"
    signature, constants, attributes = {}, {}, {}
    for position, parameter in enumerate(launch.kernel.params):
        name = parameter.name
        if name in launch.tensors:
            buffer = _describe_buffer(plan, launch.tensors[name])
            signature[name] = buffer["type"]
            attributes[(position,)] = [["tt.divisibility", 16]]
            if is_amd and triton.knobs.amd.use_buffer_ops and buffer["bytes"] < 2**31:
                attributes[(position,)].append(["tt.pointer_range", 32])
        elif parameter.is_constexpr or launch.values[name] is None:
            signature[name], constants[name] = "constexpr", launch.values[name]
        else:
            signature[name] = "i32"  # only M, which the kernels mark as not specialised
    source = ASTSource(launch.kernel, signature, constants, attributes)
    names = ("hip", target.arch) if is_amd else ("cuda", int(target.arch.removeprefix("sm_")))
    gpu = GPUTarget(*names, target.capabilities.wave_size)
    return triton.compile(source, target=gpu, options=launch.options)


def inspect_shape(shape: Shape, config: FusedConfig, target: Target = MI355X) -> Inspection:
    """Compile every launch that `fused` makes for `shape` on `target`."""
    if not is_installed("triton"):
        raise UnsupportedError("inspect needs Triton, on Linux: pip install triton")
    from mxfp4_mm.backends.triton.launch import describe_fused

    plan = describe_fused(shape, config, target.capabilities)
    kernels = [compile_launch(plan, launch, target) for launch in plan.launches]
    return Inspection(shape, config, target, plan, kernels)


def assembly_instructions(assembly: str) -> list[str]:
    """Every instruction of the kernel, in order, without the `s_nop` that only marks time."""
    body = assembly[: assembly.index(".Lfunc_end0")]
    lines = re.findall(r"^\s+((?:[sv]|ds|buffer|global|flat|scratch)_[^;\n]*)", body, re.MULTILINE)
    return [line.strip() for line in lines if not line.startswith("s_nop")]


def summarize(inspection: Inspection) -> dict[str, Any]:
    """One shape's report. Spills and conversions are totals; other counts are the GEMM's."""
    import triton

    pairs = zip(inspection.plan.launches, inspection.kernels, strict=True)
    kernels = [_summarize_kernel(*pair, inspection.target) for pair in pairs]
    gemm = next(kernel for kernel in kernels if kernel["name"] == "mxfp4_gemm_kernel")
    return {
        **inspection.shape._asdict(),
        "launches": len(kernels),
        **{key: value for key, value in gemm.items() if key != "name"},
        **{key: sum(kernel[key] for kernel in kernels) for key in ("spills", "fp4_converts")},
        "compute_units": inspection.target.compute_units,
        **_traffic(inspection),
        "target": inspection.target.arch,
        "triton": triton.__version__,
        "config": asdict(inspection.config),
        "kernels": kernels,
    }


def emit(inspection: Inspection, folder: Path) -> None:
    """Save each launch's assembly and code object, and a description of how to launch them."""
    plan, launches = inspection.plan, []
    for launch, kernel in zip(plan.launches, inspection.kernels, strict=True):
        stem, assembly = f"{inspection.shape}.{kernel.name}", kernel.asm["amdgcn"]
        write_atomically(folder / f"{stem}.s", assembly.encode())
        write_atomically(folder / f"{stem}.hsaco", kernel.asm["hsaco"])
        launches.append(
            {
                "kernel": kernel.name,
                "assembly": f"{stem}.s",
                "code_object": f"{stem}.hsaco",
                "grid": [launch.programs, 1, 1],  # in workgroups
                "block": [kernel.metadata.num_warps * 64, 1, 1],
                "lds_bytes": kernel.metadata.shared,
                "argument_bytes": _number_after(".kernarg_segment_size:", assembly),
                "arguments": _describe_arguments(launch, assembly),
            }
        )
    description = {
        **inspection.shape._asdict(),
        "config": asdict(inspection.config),
        "inputs": list(plan.inputs),
        "output": "out",
        "buffers": {name: _describe_buffer(plan, name) for name in plan.inputs | plan.created},
        "launches": launches,
    }
    text = json.dumps(description, indent=2) + "\n"
    write_atomically(folder / f"{inspection.shape}.json", text.encode())


def _number_after(label: str, assembly: str) -> int:
    match = re.search(rf"{re.escape(label)}\s+(\d+)", assembly)
    if match is None:
        raise UnsupportedError(f"this Triton's assembly does not state {label!r}")
    return int(match[1])


def _describe_buffer(plan: "TritonPlan", name: str) -> dict[str, Any]:
    size, dtype = (plan.inputs | plan.created)[name]
    return {"type": _POINTER_TYPES[dtype], "shape": size, "bytes": math.prod(size) * dtype.itemsize}


def _describe_arguments(launch: "TritonLaunch", assembly: str) -> list[dict[str, Any]]:
    arguments: list[dict[str, Any]] = []
    for parameter in launch.kernel.params:
        if parameter.name in launch.tensors:
            arguments.append({"name": parameter.name, "buffer": launch.tensors[parameter.name]})
        elif not parameter.is_constexpr and launch.values[parameter.name] is not None:
            arguments.append({"name": parameter.name, "value": launch.values[parameter.name]})
    # Triton appends two pointers, which these kernels never follow.
    arguments += [{"name": name, "value": 0} for name in ("global_scratch", "profile_scratch")]
    slots = re.findall(
        r"\.offset:\s+(\d+)\s+\.size:\s+(\d+)\s+\.value_kind:\s+(?!hidden)\w", assembly
    )
    return [
        argument | {"offset": int(offset), "size": int(size)}
        for argument, (offset, size) in zip(arguments, slots, strict=True)
    ]


def _summarize_kernel(launch: "TritonLaunch", kernel: Any, target: Target) -> dict[str, Any]:
    assembly, lds_bytes = kernel.asm["amdgcn"], kernel.metadata.shared
    instructions = assembly_instructions(assembly)

    def count(prefix: str) -> int:
        return sum(instruction.startswith(prefix) for instruction in instructions)

    # In waves for each of a unit's four SIMDs. The compiler's figure does not know Triton's LDS.
    by_lds = target.capabilities.shared_bytes // max(lds_bytes, 1) * kernel.metadata.num_warps
    return {
        "name": kernel.name,
        "workgroups": launch.programs,
        "vgprs": _number_after(".vgpr_count:", assembly),
        "spills": sum(_number_after(f".{kind}gpr_spill_count:", assembly) for kind in "sv"),
        "lds_bytes": lds_bytes,
        "instructions": len(instructions),
        "scaled_mfma": count("v_mfma_scale_"),
        "fp4_converts": count("v_cvt_scalef32_pk_fp4_"),
        "barriers": count("s_barrier"),
        "occupancy": min(_number_after("; Occupancy:", assembly), math.ceil(by_lds / 4)),
    }


def _traffic(inspection: Inspection) -> dict[str, int]:
    """Bytes that the problem needs, and bytes that workgroups load and store, repeats included."""
    (m, n, k), config, created = inspection.shape, inspection.config, inspection.plan.created
    per_row = k // 2 + k // 32  # of packed values and their scales
    a, b, out = 2 * m * k, n * per_row, 2 * m * n
    tiles_m, tiles_n = math.ceil(m / config.block_m), math.ceil(n / config.block_n)
    moved = b * tiles_m + out
    moved += a + m * per_row * (1 + tiles_n) if config.quantize_once else a * tiles_n
    if "parts" in created:
        moved += 2 * _describe_buffer(inspection.plan, "parts")["bytes"]
    return {"bytes_needed": inspection.shape.bytes_needed, "bytes_moved": moved}
