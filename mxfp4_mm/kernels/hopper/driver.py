"""Compile CUDA C++ with NVRTC, keep the result on disk, and launch it on torch's stream."""

import ctypes
import functools
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs
import torch
from cuda.bindings import driver, nvrtc

from mxfp4_mm.errors import UnsupportedError
from mxfp4_mm.files import write_atomically

SOURCE_FOLDER = Path(__file__).parent
_ARGUMENT_BYTES = 128  # the size of a tensor map, the largest kind


class Build(NamedTuple):
    """One compilation: `<name>.cu`, whose kernel is `mxfp4_<name>`, with these macros."""

    name: str
    macros: tuple[tuple[str, int], ...]


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"CUDA call failed with {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


def compile_cubin(build: Build) -> tuple[bytes, str]:
    """Machine code for sm_90a and the assembler's report. This needs no GPU."""
    source = (SOURCE_FOLDER / f"{build.name}.cu").read_bytes()
    options = [b"-arch=sm_90a", b"-std=c++17", b"--ptxas-options=-v"]
    options += [b"-I" + os.fsencode(SOURCE_FOLDER)]
    options += [f"-D{name}={value}".encode() for name, value in build.macros]
    program = _checked(nvrtc.nvrtcCreateProgram(source, f"{build.name}.cu".encode(), 0, [], []))
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        report = log.rstrip(b"\0").decode()
        if failed:
            raise UnsupportedError(f"NVRTC cannot compile {build}:\n{report}")
        cubin = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        _checked(nvrtc.nvrtcDestroyProgram(program))
    return cubin, report


def cached_cubin(build: Build) -> bytes:
    """`compile_cubin`, through a disk cache whose entries carry their own checksum."""
    sources = [path.read_bytes() for path in sorted(SOURCE_FOLDER.glob("*.cu*"))]
    key = hashlib.sha256(repr((build, _checked(nvrtc.nvrtcVersion()), sources)).encode())
    folder = os.environ.get("MXFP4_CACHE_DIR") or platformdirs.user_cache_dir("mxfp4-mm")
    path = Path(folder) / f"{build.name}-{key.hexdigest()[:32]}.bin"
    if path.exists():
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    cubin, _ = compile_cubin(build)
    try:
        write_atomically(path, hashlib.sha256(cubin).digest() + cubin)
    except OSError as error:
        raise UnsupportedError(
            f"cannot cache kernels in {folder} ({error.strerror}); set MXFP4_CACHE_DIR"
        ) from error
    return cubin


@functools.cache
def _context(device: int) -> Any:
    _checked(driver.cuInit(0))
    return _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device))))


class _current:
    """Make a context current for a `with` block. A new thread has none."""

    def __init__(self, context: Any) -> None:
        self.context = context

    def __enter__(self) -> None:
        _checked(driver.cuCtxPushCurrent(self.context))

    def __exit__(self, *error: object) -> None:
        driver.cuCtxPopCurrent()


@functools.cache
def _function(build: Build, shared_bytes: int, device: int) -> Any:
    cubin = cached_cubin(build)
    with _current(_context(device)):
        module = _checked(driver.cuModuleLoadData(cubin))
        function = _checked(driver.cuModuleGetFunction(module, f"mxfp4_{build.name}".encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
    return function


class Boxes(NamedTuple):
    """A pointer that is passed as a tensor map, through which the kernel copies boxes."""

    element_bytes: int
    shape: tuple[int, ...]  # innermost first
    strides: tuple[int, ...]  # in bytes, of all but the innermost
    box: tuple[int, ...]
    swizzle: bool = False


def _encode(tensor_map: Any, boxes: Boxes) -> None:
    """Fill in `tensor_map`, but for its address."""
    data_type = f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * boxes.element_bytes}"
    swizzle = f"CU_TENSOR_MAP_SWIZZLE_{'128B' if boxes.swizzle else 'NONE'}"
    encoded = _checked(
        driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, data_type),
            len(boxes.shape),
            256,
            [driver.cuuint64_t(size) for size in boxes.shape],
            [driver.cuuint64_t(stride) for stride in boxes.strides],
            [driver.cuuint32_t(size) for size in boxes.box],
            [driver.cuuint32_t(1) for _ in boxes.box],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, swizzle),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    ctypes.memmove(tensor_map.getPtr(), encoded.getPtr(), _ARGUMENT_BYTES)


def bind_kernel(
    build: Build,
    device: int,
    grid: tuple[int, int, int],
    threads: int,
    shared_bytes: int,
    *,
    pointers: tuple[Boxes | None, ...],
    sizes: tuple[int, ...],
    overlap: bool = False,
) -> Callable[..., None]:
    """A function that launches the kernel on one address per `pointers`, followed by `sizes`.

    With `overlap`, the kernel may start before the one ahead of it ends, and waits for it itself.
    """
    function, context = _function(build, shared_bytes, device), _context(device)
    count = len(pointers) + len(sizes)
    storage = ctypes.create_string_buffer((count + 1) * _ARGUMENT_BYTES)
    start = ctypes.addressof(storage)
    offsets = [-start % _ARGUMENT_BYTES + i * _ARGUMENT_BYTES for i in range(count)]
    places = (ctypes.c_void_p * count)(*(start + offset for offset in offsets))
    words = [ctypes.c_uint64.from_buffer(storage, offset) for offset in offsets]
    for word, size in zip(words[len(pointers) :], sizes, strict=True):
        word.value = size
    maps: list[Any] = [None] * len(pointers)
    with _current(context):
        for i, boxes in enumerate(pointers):
            if boxes:
                maps[i] = driver.CUtensorMap(_ptr=places[i])
                _encode(maps[i], boxes)
    lock = threading.Lock()  # the driver has copied the arguments when a launch returns

    @functools.lru_cache(maxsize=16)
    def settings(stream: int) -> Any:
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared_bytes
        config.hStream = driver.CUstream(stream)
        if overlap:
            attribute = driver.CUlaunchAttribute()
            ids = driver.CUlaunchAttributeID
            attribute.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        return config

    def launch(*addresses: int) -> None:
        # torch.cuda.current_stream builds an object, which takes longer than the launch.
        config = settings(torch._C._cuda_getCurrentRawStream(device))
        with lock, _current(context):
            for word, tensor_map, address in zip(words, maps, addresses, strict=False):
                if tensor_map is None:
                    word.value = address
                else:
                    _checked(driver.cuTensorMapReplaceAddress(tensor_map, address))
            _checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(places), 0))

    return launch
