"""Compile a call's kernels for a GPU that need not be here, and read facts from AMD's assembly."""

import json
import math
import re
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from mxfp4_mm.backends.base import is_installed
from mxfp4_mm.backends.triton.family import build_triton, meta_operands
from mxfp4_mm.errors import UnsupportedError
from mxfp4_mm.problem import Problem
from mxfp4_mm.support.files import write_atomically
from mxfp4_mm.target import Target

_INPUTS = {
    "shuffled": ("a", "b_shuffle", "b_scale_sh"),
    "standard": ("x", "codes", "scales", "bias", "out", "ends"),
}
# Temporaries go by the first parameter that takes them.
_TEMPORARIES = {"out": "parts", "packed": "a_q", "values": "a_q", "scale": "a_scale_sh"}


class Inspection(NamedTuple):
    problem: Problem
    config: Any
    launches: list[Any]  # each a `Launch`
    buffers: dict[str, torch.Tensor]  # by name, the inputs first


def compile_for(target: Target, run: Any, *operands: Any) -> list[Any]:
    """The launches of `run`, by Triton's own path, under a driver that claims `target`."""
    import triton

    from mxfp4_mm.backends.triton.launch import launches_of

    if triton.knobs.runtime.interpret:
        raise UnsupportedError("compiling needs TRITON_INTERPRET to be unset")
    gpu, arch = target.capabilities, target.arch
    names = ("hip", arch) if gpu.vendor == "amd" else ("cuda", int(arch.removeprefix("sm_")))
    driver = SimpleNamespace(
        get_current_device=lambda: f"absent {arch}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget(*names, gpu.wave_size),
    )
    with patch.object(triton.runtime.jit, "driver", SimpleNamespace(active=driver)):
        return launches_of(run, *operands)


def inspect_problem(problem: Problem, config: Any) -> Inspection:
    """Compile every launch that `fused` makes for `problem` with `config`."""
    if not is_installed("triton"):
        raise UnsupportedError("inspect needs Triton, on Linux: pip install triton")
    operands = meta_operands(problem)
    launches = compile_for(problem.target, build_triton(problem, config)[1], *operands)
    named = zip(_INPUTS[problem.operation.layout], operands, strict=False)
    buffers = {name: each for name, each in named if each is not None}
    buffers["out"] = launches[-1].arguments["out_ptr"]
    for name, value in (pair for launch in launches for pair in launch.arguments.items()):
        if torch.is_tensor(value) and not any(value is each for each in buffers.values()):
            buffers[_TEMPORARIES[name.removesuffix("_ptr")]] = value
    return Inspection(problem, config, launches, buffers)


def assembly_instructions(assembly: str) -> list[str]:
    """Every instruction of the kernel, in order, without the `s_nop` that only marks time."""
    body = assembly[: assembly.index(".Lfunc_end0")]
    lines = re.findall(r"^\s+((?:[sv]|ds|buffer|global|flat|scratch)_[^;\n]*)", body, re.MULTILINE)
    return [line.strip() for line in lines if not line.startswith("s_nop")]


def summarize(inspection: Inspection) -> dict[str, Any]:
    """One shape's report. Spills and conversions are totals; other counts are the GEMM's."""
    import triton

    target = inspection.problem.target
    kernels = [_summarize_kernel(launch, target) for launch in inspection.launches]
    gemm = next(each for each in kernels if re.search("_(gemm|linear)_", each["name"]))
    return {
        "launches": len(kernels),
        **{key: value for key, value in gemm.items() if key != "name"},
        **{key: sum(kernel[key] for kernel in kernels) for key in ("spills", "fp4_converts")},
        "compute_units": target.compute_units,
        "bytes_needed": inspection.problem.bytes_needed,
        "bytes_moved": _bytes_moved(inspection),
        "target": target.arch,
        "triton": triton.__version__,
        "config": asdict(inspection.config),
        "kernels": kernels,
    }


def emit(inspection: Inspection, folder: Path) -> None:
    """Save each launch's assembly and code object, and a description of how to launch them."""
    problem, launches = inspection.problem, []
    label = problem.label.replace(" ", "-")
    for kernel, programs, arguments in inspection.launches:
        stem, assembly = f"{label}.{kernel.name}", kernel.asm["amdgcn"]
        write_atomically(folder / f"{stem}.s", assembly.encode())
        write_atomically(folder / f"{stem}.hsaco", kernel.asm["hsaco"])
        launches.append(
            {
                "kernel": kernel.name,
                "assembly": f"{stem}.s",
                "code_object": f"{stem}.hsaco",
                "grid": [programs, 1, 1],  # in workgroups
                "block": [kernel.metadata.num_warps * 64, 1, 1],
                "lds_bytes": kernel.metadata.shared,
                "argument_bytes": _number_after(".kernarg_segment_size:", assembly),
                "arguments": _describe_arguments(inspection, arguments, assembly),
            }
        )
    names = [*inspection.buffers]
    description = {
        **problem.described(),
        "config": asdict(inspection.config),
        "inputs": names[: names.index("out")],
        "output": "out",
        "buffers": {name: _describe_buffer(each) for name, each in inspection.buffers.items()},
        "launches": launches,
    }
    write_atomically(folder / f"{label}.json", (json.dumps(description, indent=2) + "\n").encode())


def _number_after(label: str, assembly: str) -> int:
    match = re.search(rf"{re.escape(label)}\s+(\d+)", assembly)
    if match is None:
        raise UnsupportedError(f"this Triton's assembly does not state {label!r}")
    return int(match[1])


def _describe_buffer(tensor: torch.Tensor) -> dict[str, Any]:
    from triton.runtime.jit import mangle_type

    return {"type": mangle_type(tensor), "shape": tensor.shape, "bytes": tensor.nbytes}


def _describe_arguments(inspection: Inspection, given: dict[str, Any], assembly: str) -> list[Any]:
    names = {id(tensor): name for name, tensor in inspection.buffers.items()}
    arguments = [
        {"name": name} | ({"buffer": names[id(value)]} if id(value) in names else {"value": value})
        for name, value in given.items()
    ]
    # Triton appends two pointers, which these kernels never follow.
    arguments += [{"name": name, "value": 0} for name in ("global_scratch", "profile_scratch")]
    slots = re.findall(
        r"\.offset:\s+(\d+)\s+\.size:\s+(\d+)\s+\.value_kind:\s+(?!hidden)\w", assembly
    )
    return [
        argument | {"offset": int(offset), "size": int(size)}
        for argument, (offset, size) in zip(arguments, slots, strict=True)
    ]


def _summarize_kernel(launch: Any, target: Target) -> dict[str, Any]:
    kernel = launch.compiled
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


def _bytes_moved(inspection: Inspection) -> int:
    """What workgroups load and store, repeats included. Experts are taken to have equal shares."""
    (m, n, k), config, buffers = inspection.problem.shape, inspection.config, inspection.buffers
    groups, a = min(inspection.problem.operation.groups, m), 2 * m * k
    tiles_m = groups * math.ceil(m / groups / config.block_m)
    tiles_n = math.ceil(n / config.block_n)
    moved = n * (k // 2 + k // 32) * tiles_m + 2 * m * n + a * tiles_n
    if "a_q" in buffers:
        quantized = buffers["a_q"].nbytes + m * k // 32 * (buffers["a_q"].dtype is torch.uint8)
        moved += a + quantized * (1 + tiles_n) - a * tiles_n
    return moved + 2 * sum(buffers[name].nbytes for name in {"parts"} & buffers.keys())
