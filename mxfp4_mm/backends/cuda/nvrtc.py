"""Compile CUDA C++ with NVRTC, and keep the result on disk."""

import functools
import hashlib
import os
import warnings
from pathlib import Path
from typing import Any

import platformdirs

from mxfp4_mm.backends.cuda.config import Build
from mxfp4_mm.errors import UnsupportedError
from mxfp4_mm.support.files import write_atomically

SOURCE_FOLDER = Path(__file__).with_name("kernels")


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a cuda-bindings call, which comes after its status."""
    if result[0]:
        raise RuntimeError(f"CUDA call failed with {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


def compiler_name() -> str:
    from cuda.bindings import nvrtc

    return "NVRTC {}.{}".format(*checked(nvrtc.nvrtcVersion()))


def compile_cubin(build: Build, appendix: str = "") -> tuple[bytes, str]:
    """Machine code and the assembler's report, or PTX for a "compute_" arch. This needs no GPU."""
    from cuda.bindings import nvrtc

    source = (SOURCE_FOLDER / f"{build.name}.cu").read_bytes() + appendix.encode()
    options = [f"-arch={build.arch}".encode(), b"-std=c++17", b"--ptxas-options=-v"]
    # Older NVRTC, such as 13.0, takes a generic lambda for host code unless it is told otherwise.
    options += [b"-default-device", b"-I" + os.fsencode(SOURCE_FOLDER)]
    prelude = "".join(f"#define {name} {value}\n" for name, value in build.macros) + "#line 1\n"
    name = f"{build.name}.cu".encode()
    program = checked(nvrtc.nvrtcCreateProgram(prelude.encode() + source, name, 0, [], []))
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytes(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        report = log.rstrip(b"\0").decode()
        if failed:
            raise UnsupportedError(f"NVRTC cannot compile {build.name}.cu:\n{report}")
        form = "PTX" if build.arch.startswith("compute_") else "CUBIN"
        cubin = bytes(checked(getattr(nvrtc, f"nvrtcGet{form}Size")(program)))
        checked(getattr(nvrtc, f"nvrtcGet{form}")(program, cubin))
    finally:
        checked(nvrtc.nvrtcDestroyProgram(program))
    return cubin, report


@functools.cache
def _digest_of_sources(folder: Path) -> bytes:
    sources = [path.read_bytes() for path in sorted(folder.rglob("*.cu*"))]
    return hashlib.sha256(repr(sources).encode()).digest()


def cache_path(build: Build, cache_dir: str | None) -> Path:
    parts = build.name, build.arch, build.macros, compiler_name(), _digest_of_sources(SOURCE_FOLDER)
    key = hashlib.sha256(repr(parts).encode())
    folder = cache_dir or platformdirs.user_cache_dir("mxfp4-mm")
    return Path(folder) / f"{build.name}-{key.hexdigest()[:32]}.bin"


def cached_cubin(build: Build, cache_dir: str | None = None) -> bytes:
    """`compile_cubin`, through a disk cache whose entries carry their own checksum."""
    path = cache_path(build, cache_dir)
    if os.access(path, os.R_OK):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    cubin, _ = compile_cubin(build)
    try:
        write_atomically(path, hashlib.sha256(cubin).digest() + cubin)
    except OSError as error:
        message = f"cannot cache kernels in {path.parent} ({error.strerror}); set MXFP4_CACHE_DIR"
        warnings.warn(message, stacklevel=1)
    return cubin
