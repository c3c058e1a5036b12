"""Load compiled kernels and launch them on torch's current stream."""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from cuda.bindings import driver

from mxfp4_mm.backends.hopper.compiler import Build, cached_cubin, checked
from mxfp4_mm.internals import current_stream_handle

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
def _function(build: Build, shared_bytes: int, device: int, cache_dir: str | None) -> Any:
    """The kernel in the current context, which is `device`'s."""
    module = checked(driver.cuModuleLoadData(cached_cubin(build, cache_dir)))
    function = checked(driver.cuModuleGetFunction(module, f"mxfp4_{build.name}".encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
    return function


class TensorMap(NamedTuple):
    """A pointer that is passed as a tensor map, through which the kernel copies boxes."""

    element_bytes: int
    shape: tuple[int, ...]  # innermost first
    strides: tuple[int, ...]  # in bytes, of all but the innermost
    box: tuple[int, ...]
    swizzle: bool = False


def _encode(spec: TensorMap, address: int) -> bytes:
    """A tensor map."""
    data_type = f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * spec.element_bytes}"
    swizzle = f"CU_TENSOR_MAP_SWIZZLE_{'128B' if spec.swizzle else 'NONE'}"
    encoded = checked(
        driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, data_type),
            len(spec.shape),
            address,
            [driver.cuuint64_t(size) for size in spec.shape],
            [driver.cuuint64_t(stride) for stride in spec.strides],
            [driver.cuuint32_t(size) for size in spec.box],
            [driver.cuuint32_t(1) for _ in spec.box],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, swizzle),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), _ARGUMENT_BYTES)


@functools.cache
def _address_is_first_word() -> bool:
    """Whether a tensor map's address can be set like any pointer argument, by writing one word.

    That layout is not documented, so it is confirmed against the driver's own encoding. Where it
    does not hold, cuTensorMapReplaceAddress is used, which took 0.4 µs more a map on an H100.
    """
    addresses = 0x200, 0x7FFF_FFFF_FDF0
    maps = [_encode(TensorMap(2, (64, 64), (128,), (64, 8), True), at) for at in addresses]
    return maps == [address.to_bytes(8, "little") + maps[0][8:] for address in addresses]


@functools.cache
def _driver_library() -> Any:
    """For calls on every launch: cuda-bindings takes longer to convert arguments than to call."""
    return ctypes.CDLL("libcuda.so.1")


def bind_kernel(
    build: Build,
    device: int,
    grid: tuple[int, int, int],
    threads: int,
    shared_bytes: int,
    *,
    pointers: tuple[TensorMap | None, ...],
    sizes: tuple[int, ...],
    overlap: bool = False,
    cache_dir: str | None = None,
) -> Callable[..., None]:
    """A function that launches the kernel on one address per `pointers`, followed by `sizes`.

    `device` must be torch's current one, now and at each launch.
    With `overlap`, the kernel may start before the one ahead of it ends, and waits for it itself.
    """
    _use_context(device)
    function = _function(build, shared_bytes, device, cache_dir)
    count = len(pointers) + len(sizes)
    storage = ctypes.create_string_buffer((count + 1) * _ARGUMENT_BYTES)
    start = ctypes.addressof(storage)
    offsets = [-start % _ARGUMENT_BYTES + i * _ARGUMENT_BYTES for i in range(count)]
    places = (ctypes.c_void_p * count)(*(start + offset for offset in offsets))
    words = [ctypes.c_uint64.from_buffer(storage, offset) for offset in offsets]
    for word, size in zip(words[len(pointers) :], sizes, strict=True):
        word.value = size
    maps = [
        ctypes.c_void_p(at) if spec and not _address_is_first_word() else None
        for at, spec in zip(places, pointers, strict=False)
    ]
    for place, spec in zip(places, pointers, strict=False):
        if spec:
            ctypes.memmove(place, _encode(spec, _ARGUMENT_BYTES), _ARGUMENT_BYTES)
    launch_kernel, handle = _driver_library().cuLaunchKernelEx, ctypes.c_void_p(int(function))
    replace_address = _driver_library().cuTensorMapReplaceAddress
    lock = threading.Lock()  # the driver has copied the arguments when a launch returns

    @functools.lru_cache(maxsize=16)
    def launch_config(stream: int) -> tuple[Any, ctypes.c_void_p]:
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
        _owner, config = launch_config(current_stream_handle(device))
        _use_context(device)
        with lock:
            for i, address in enumerate(addresses):
                if maps[i] is None:
                    words[i].value = address
                elif status := replace_address(maps[i], ctypes.c_void_p(address)):
                    checked((driver.CUresult(status),))
            status = launch_kernel(config, handle, places, None)
        if status:
            checked((driver.CUresult(status),))

    return launch
