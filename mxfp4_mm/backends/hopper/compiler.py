"""Compile CUDA C++ with NVRTC, and keep the result on disk."""

import hashlib
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs
from cuda.bindings import nvrtc

from mxfp4_mm.errors import UnsupportedError
from mxfp4_mm.files import write_atomically

SOURCE_FOLDER = Path(__file__).parent


class Build(NamedTuple):
    """One compilation: `<name>.cu`, whose kernel is `mxfp4_<name>`, with these macros."""

    name: str
    macros: tuple[tuple[str, int], ...]


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a cuda-bindings call, which comes after its status."""
    if result[0]:
        raise RuntimeError(f"CUDA call failed with {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


def compile_cubin(build: Build) -> tuple[bytes, str]:
    """Machine code for sm_90a and the assembler's report. This needs no GPU."""
    source = (SOURCE_FOLDER / f"{build.name}.cu").read_bytes()
    options = [b"-arch=sm_90a", b"-std=c++17", b"--ptxas-options=-v"]
    options += [b"-I" + os.fsencode(SOURCE_FOLDER)]
    options += [f"-D{name}={value}".encode() for name, value in build.macros]
    program = checked(nvrtc.nvrtcCreateProgram(source, f"{build.name}.cu".encode(), 0, [], []))
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytes(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        report = log.rstrip(b"\0").decode()
        if failed:
            raise UnsupportedError(f"NVRTC cannot compile {build}:\n{report}")
        cubin = bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        checked(nvrtc.nvrtcDestroyProgram(program))
    return cubin, report


def cached_cubin(build: Build, cache_dir: str | None = None) -> bytes:
    """`compile_cubin`, through a disk cache whose entries carry their own checksum."""
    sources = [path.read_bytes() for path in sorted(SOURCE_FOLDER.glob("*.cu*"))]
    key = hashlib.sha256(repr((build, checked(nvrtc.nvrtcVersion()), sources)).encode())
    folder = cache_dir or platformdirs.user_cache_dir("mxfp4-mm")
    path = Path(folder) / f"{build.name}-{key.hexdigest()[:32]}.bin"
    if os.access(path, os.R_OK):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    cubin, _ = compile_cubin(build)
    try:
        write_atomically(path, hashlib.sha256(cubin).digest() + cubin)
    except OSError as error:
        message = f"cannot cache kernels in {folder} ({error.strerror}); set MXFP4_CACHE_DIR"
        warnings.warn(message, stacklevel=1)
    return cubin
