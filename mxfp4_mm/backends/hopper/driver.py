"""Load compiled kernels and launch them on torch's current stream."""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver

from mxfp4_mm.backends.hopper.compiler import Build, cached_cubin, checked
from mxfp4_mm.errors import UnsupportedError

_THREAD = threading.local()
_ARGUMENT_BYTES = 128  # the size of a tensor map, the largest kind


def _use_context(device: int) -> None:
    """Give this thread the context of torch's current device. A new thread has none."""
    if getattr(_THREAD, "device", None) != device:
        checked(driver.cuInit(0))
        context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device))))
        checked(driver.cuCtxSetCurrent(context))
        _THREAD.device = device


@functools.cache
def _function(build: Build, shared_bytes: int, device: int) -> Any:
    """The kernel in the current context, which is `device`'s."""
    module = checked(driver.cuModuleLoadData(cached_cubin(build)))
    function = checked(driver.cuModuleGetFunction(module, f"mxfp4_{build.name}".encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
    return function


class Boxes(NamedTuple):
    """A pointer that is passed as a tensor map, through which the kernel copies boxes."""

    element_bytes: int
    shape: tuple[int, ...]  # innermost first
    strides: tuple[int, ...]  # in bytes, of all but the innermost
    box: tuple[int, ...]
    swizzle: bool = False


def _encode(boxes: Boxes, address: int) -> bytes:
    """A tensor map."""
    data_type = f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * boxes.element_bytes}"
    swizzle = f"CU_TENSOR_MAP_SWIZZLE_{'128B' if boxes.swizzle else 'NONE'}"
    encoded = checked(
        driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, data_type),
            len(boxes.shape),
            address,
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
    return ctypes.string_at(encoded.getPtr(), _ARGUMENT_BYTES)


def _tensor_map_template(boxes: Boxes) -> bytes:
    """A tensor map whose first word is to be set to an address, like any pointer argument.

    The layout is not documented, so it is confirmed against the driver's own encoding.
    """
    addresses = 0x200, 0x7FFF_FFFF_FDF0
    maps = [_encode(boxes, address) for address in addresses]
    if maps != [address.to_bytes(8, "little") + maps[0][8:] for address in addresses]:
        raise UnsupportedError(
            "this CUDA driver lays out tensor maps in an unknown way; set MXFP4_BACKEND=triton"
        )
    return maps[0]


@functools.cache
def _launch_call() -> Any:
    """cuLaunchKernelEx, without the time that cuda-bindings takes to convert its arguments."""
    return ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx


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

    `device` must be torch's current one, now and at each launch.
    With `overlap`, the kernel may start before the one ahead of it ends, and waits for it itself.
    """
    _use_context(device)
    function = _function(build, shared_bytes, device)
    count = len(pointers) + len(sizes)
    storage = ctypes.create_string_buffer((count + 1) * _ARGUMENT_BYTES)
    start = ctypes.addressof(storage)
    offsets = [-start % _ARGUMENT_BYTES + i * _ARGUMENT_BYTES for i in range(count)]
    places = (ctypes.c_void_p * count)(*(start + offset for offset in offsets))
    words = [ctypes.c_uint64.from_buffer(storage, offset) for offset in offsets]
    for word, size in zip(words[len(pointers) :], sizes, strict=True):
        word.value = size
    for place, boxes in zip(places, pointers, strict=False):
        if boxes:
            ctypes.memmove(place, _tensor_map_template(boxes), _ARGUMENT_BYTES)
    launch_kernel, handle = _launch_call(), ctypes.c_void_p(int(function))
    lock = threading.Lock()  # the driver has copied the arguments when a launch returns

    @functools.lru_cache(maxsize=16)
    def settings(stream: int) -> tuple[Any, ctypes.c_void_p]:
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
        return config, ctypes.c_void_p(config.getPtr())

    def launch(*addresses: int) -> None:
        # torch.cuda.current_stream builds an object, which takes longer than the launch.
        _owner, config = settings(torch._C._cuda_getCurrentRawStream(device))
        _use_context(device)
        with lock:
            for i, address in enumerate(addresses):
                words[i].value = address
            status = launch_kernel(config, handle, places, None)
        if status:
            checked((driver.CUresult(status),))

    return launch
