"""Compile a call's kernels for a GPU that need not be here, and describe their launches."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from mxfp4_mm.backends.base import is_installed
from mxfp4_mm.backends.triton.assembly import argument_slots, issue_floor, kernel_facts
from mxfp4_mm.backends.triton.assembly import assembly_instructions as assembly_instructions
from mxfp4_mm.backends.triton.family import build_triton, meta_operands
from mxfp4_mm.errors import InputError, UnsupportedError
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
    config: Any  # None unless the kernels are ours
    launches: list[Any]  # each a `Launch` or a `SeenLaunch`
    buffers: dict[str, torch.Tensor]  # by name, the inputs first


def driver_of(target: Target) -> Any:
    """As much of Triton's driver for `target` as compiling and host code ask for."""
    import triton

    if triton.knobs.runtime.interpret:
        raise UnsupportedError("compiling needs TRITON_INTERPRET to be unset")
    gpu, arch = target.capabilities, target.arch
    names = ("hip", arch) if gpu.vendor == "amd" else ("cuda", int(arch.removeprefix("sm_")))
    properties = {"max_shared_mem": gpu.shared_bytes, "warpSize": gpu.wave_size}
    properties |= {"multiprocessor_count": target.compute_units}
    return SimpleNamespace(
        get_current_device=lambda: f"absent {arch}",
        get_current_stream=lambda device=None: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget(*names, gpu.wave_size),
        get_active_torch_device=lambda: torch.device("cuda", 0),
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )


def compile_for(target: Target, run: Any, *operands: Any) -> list[Any]:
    """The launches of `run`, by Triton's own path, under a driver that claims `target`."""
    import triton

    from mxfp4_mm.backends.triton.launch import launches_of

    with patch.object(triton.runtime.jit, "driver", SimpleNamespace(active=driver_of(target))):
        return launches_of(run, *operands)


def named_inputs(problem: Problem, operands: Sequence[Any]) -> dict[str, torch.Tensor]:
    named = zip(_INPUTS[problem.operation.layout], operands, strict=False)
    return {name: each for name, each in named if each is not None}


def _buffer_of(tensor: torch.Tensor, buffers: dict[str, torch.Tensor]) -> str | None:
    """The name of the buffer that `tensor` is, or is a view of."""
    storage = tensor.untyped_storage()
    return next((name for name, each in buffers.items() if each.untyped_storage() is storage), None)


def inspection_of(
    problem: Problem, config: Any, launches: list[Any], inputs: dict[str, Any], out: Any
) -> Inspection:
    if not torch.is_tensor(out):
        raise InputError(f"expected a tensor as the result, got {type(out).__name__}")
    buffers = inputs | {"out": out}
    for name, value in (pair for launch in launches for pair in launch.arguments.items()):
        if torch.is_tensor(value) and not _buffer_of(value, buffers):
            name = _TEMPORARIES.get(name.removesuffix("_ptr"), name.removesuffix("_ptr"))
            buffers[f"{name}_{len(buffers)}" if name in buffers else name] = value
    return Inspection(problem, config, launches, buffers)


def inspect_problem(problem: Problem, config: Any) -> Inspection:
    """Compile every launch that `fused` makes for `problem` with `config`."""
    if not is_installed("triton"):
        raise UnsupportedError("inspect needs Triton, on Linux: pip install triton")
    operands = meta_operands(problem)
    launches = compile_for(problem.target, build_triton(problem, config)[1], *operands)
    out = launches[-1].arguments["out_ptr"]
    return inspection_of(problem, config, launches, named_inputs(problem, operands), out)


def summarize_launch(launch: Any, problem: Problem, share: float = 1) -> dict[str, Any]:
    """`share` is how much of the product it computes, if it has matrix instructions."""
    kernel, target, (m, n, k) = launch.compiled, problem.target, problem.shape
    waves, floor = launch.programs * kernel.metadata.num_warps, None
    if "amdgcn" in kernel.asm:  # no MFMA has fewer than 16 rows
        floor = issue_floor(kernel.asm["amdgcn"], waves, share * max(m, 16) * n * k, target)
    about = {"name": kernel.name, "workgroups": launch.programs, "waves": waves}
    return about | kernel_facts(kernel, target) | {"issue_floor_us": floor}


def summarize(inspection: Inspection) -> dict[str, Any]:
    """One shape's report. Spills and conversions are totals; other counts are the GEMM's."""
    import triton

    problem, config, launches, _ = inspection
    products = sum("v_mfma" in each.compiled.asm.get("amdgcn", "") for each in launches)
    kernels = [summarize_launch(each, problem, 1 / max(products, 1)) for each in launches]
    gemm = max(kernels, key=lambda each: (each["matrix_instructions"], each["instructions"]))
    report = {
        "launches": len(kernels),
        **{key: value for key, value in gemm.items() if key != "name"},
        **{key: sum(kernel[key] for kernel in kernels) for key in ("spills", "fp4_converts")},
        "compute_units": problem.target.compute_units,
        "bytes_needed": problem.bytes_needed,
        "target": problem.target.arch,
        "triton": triton.__version__,
        "kernels": kernels,
    }
    if config is None:
        return report
    moved = {"bytes_moved": _bytes_moved(inspection), "weight_reads": _weight_reads(inspection)}
    return report | moved | {"config": asdict(config)}


def emit(inspection: Inspection, folder: Path) -> None:
    """Save each launch's assembly and code object, and a description of how to launch them."""
    problem, launches = inspection.problem, []
    label, gpu = problem.label.replace(" ", "-"), problem.target.capabilities
    kinds = (
        {"s": "amdgcn", "hsaco": "hsaco"}
        if gpu.vendor == "amd"
        else {"ptx": "ptx", "cubin": "cubin"}
    )
    files: dict[str, bytes] = {}
    stems: dict[str, str] = {}  # by each binary's hash, since one kernel may have several
    for launch in inspection.launches:
        kernel, stem = launch.compiled, f"{label}.{launch.compiled.name}"
        stem = stems.setdefault(kernel.hash, stem + f".{len(stems)}" * (stem in stems.values()))
        (text, assembly), (binary, code) = (
            (f"{stem}.{end}", kernel.asm[kinds[end]]) for end in kinds
        )
        files |= {text: assembly.encode(), binary: code}
        slots, size = argument_slots(kernel)
        launches.append(
            {
                "kernel": kernel.name,
                "assembly": text,
                "code_object": binary,
                "grid": getattr(launch, "grid", (launch.programs, 1, 1)),  # in workgroups
                "block": [kernel.metadata.num_warps * gpu.wave_size, 1, 1],
                "lds_bytes": kernel.metadata.shared,
                "argument_bytes": size,
                "arguments": _describe_arguments(inspection, launch.arguments, slots),
            }
        )
    names = [*inspection.buffers]
    description = {
        **problem.described(),
        "config": inspection.config and asdict(inspection.config),
        "inputs": names[: names.index("out")],
        "output": "out",
        "buffers": {name: _describe_buffer(each) for name, each in inspection.buffers.items()},
        "launches": launches,
    }
    files[f"{label}.json"] = (json.dumps(description, indent=2) + "\n").encode()
    try:
        for name, content in files.items():
            write_atomically(folder / name, content)
    except OSError as error:
        raise InputError(f"--emit: cannot write to {folder}: {error.strerror}") from error


def _describe_buffer(tensor: torch.Tensor) -> dict[str, Any]:
    from triton.runtime.jit import mangle_type

    return {"type": mangle_type(tensor), "shape": tensor.shape, "bytes": tensor.nbytes}


def _describe_arguments(
    inspection: Inspection, given: dict[str, Any], slots: list[Any]
) -> list[Any]:
    def describe(value: Any) -> dict[str, Any]:
        if isinstance(value, int | float):
            return {"value": value}
        if not torch.is_tensor(value):
            raise UnsupportedError(
                f"--emit cannot describe a {type(value).__name__} as an argument"
            )
        name = str(_buffer_of(value, inspection.buffers))
        start = value.data_ptr() - inspection.buffers[name].data_ptr()
        return {"buffer": name} | ({"buffer_offset": start} if start else {})

    arguments = [{"name": name} | describe(value) for name, value in given.items()]
    # Triton appends two pointers, which few kernels follow.
    arguments += [{"name": name, "value": 0} for name in ("global_scratch", "profile_scratch")]
    return [
        argument | {"offset": offset, "size": size}
        for argument, (offset, size) in zip(arguments, slots, strict=True)
    ]


def _weight_reads(inspection: Inspection) -> int:
    """How often each weight is loaded. Experts are taken to have equal shares of the rows."""
    m, groups = inspection.problem.shape.m, inspection.problem.operation.groups
    return math.ceil(m / min(groups, m) / inspection.config.block_m)


def _bytes_moved(inspection: Inspection) -> int:
    """What workgroups load and store, repeats included."""
    (m, n, k), config, buffers = inspection.problem.shape, inspection.config, inspection.buffers
    groups, a = min(inspection.problem.operation.groups, m), 2 * m * k
    tiles_m = groups * _weight_reads(inspection)
    tiles_n = math.ceil(n / config.block_n)
    moved = n * (k // 2 + k // 32) * tiles_m + 2 * m * n + a * tiles_n
    if "a_q" in buffers:
        quantized = buffers["a_q"].nbytes + m * k // 32 * (buffers["a_q"].dtype is torch.uint8)
        moved += a + quantized * (1 + tiles_n) - a * tiles_n
    return moved + 2 * sum(buffers[name].nbytes for name in {"parts"} & buffers.keys())
