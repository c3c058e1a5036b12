"""Load compiled kernels, launch them, and encode tensor maps.

Launches and encoding go through ctypes, because cuda-bindings takes several microseconds to convert
the arguments. Nothing here is changed by a launch, so threads need no lock.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from cuda.bindings import driver

from mxfp4_mm.backends.hopper.compiler import Build, cached_cubins, checked

# How many values of M each binding remembers. Any other costs a few microseconds more.
KEPT_SIZES = 16384

_THREAD = threading.local()
_FUNCTIONS: dict[tuple[Build, int], Any] = {}
_LOADING = threading.Lock()

# CUlaunchConfig: the grid, the block, shared bytes, the stream, the attributes and their number.
_LAUNCH_CONFIG = struct.Struct("7IQQI4x")
_OVERLAP = driver.CUlaunchAttribute()
_OVERLAP.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_OVERLAP.value.programmaticStreamSerializationAllowed = 1

# (stream, the packed `Arguments` of the kernel, and the grid's x, y and z)
Launch = Callable[[int, bytes, int, int, int], None]


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def use_context(device: int) -> None:
    """Give this thread the context of torch's current device. A new thread has none."""
    if getattr(_THREAD, "device", None) != device:
        checked(driver.cuInit(0))
        context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device))))
        checked(driver.cuCtxSetCurrent(context))
        _THREAD.device = device


def load_kernels(builds: Iterable[Build], device: int, cache_dir: str | None) -> None:
    """Compile in parallel whichever of `builds` is not on `device` yet, and load it."""
    use_context(device)
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    with _LOADING:
        missing = [build for build in dict.fromkeys(builds) if (build, device) not in _FUNCTIONS]
        for build, cubin in zip(missing, cached_cubins(missing, cache_dir), strict=True):
            module = checked(driver.cuModuleLoadData(cubin))
            function = checked(driver.cuModuleGetFunction(module, f"mxfp4_{build.name}".encode()))
            checked(driver.cuFuncSetAttribute(function, limit, build.shared_bytes))
            _FUNCTIONS[build, device] = function


def launcher(build: Build, device: int) -> Launch:
    """The launch of a loaded kernel. It may start before the kernel ahead of it has ended."""
    handle = ctypes.c_void_p.from_param(int(_FUNCTIONS[build, device]))
    launch_kernel, pack_config = _library().cuLaunchKernelEx, _LAUNCH_CONFIG.pack
    threads, shared_bytes, overlap = build.threads, build.shared_bytes, _OVERLAP.getPtr()
    by_reference, pointer = ctypes.byref, ctypes.c_char_p

    def launch(stream: int, arguments: bytes, x: int, y: int, z: int) -> None:
        config = pack_config(x, y, z, threads, 1, 1, shared_bytes, stream, overlap, 1)
        if status := launch_kernel(config, handle, by_reference(pointer(arguments)), None):
            checked((driver.CUresult(status),))

    return launch


class TensorMap(NamedTuple):
    """A tensor of bytes, which a kernel copies in boxes with a swizzle as wide as their rows."""

    shape: tuple[int, ...]  # innermost first; each launch gives the second size anew
    strides: tuple[int, ...]  # of all but the innermost
    box: tuple[int, ...]  # and so it does here


# (the tensor's address, its second size, that of a box) -> the 128 bytes of its map
Encode = Callable[[int, int, int], bytes]

_SWIZZLES = {64: 2, 128: 3}  # CUtensorMapSwizzle
_BYTES, _NOT_INTERLEAVED, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 0, 2, 0
_Storage = ctypes.c_char * 192  # holds a map at a multiple of 64
_ADDRESS_AND_REST = struct.Struct("Q120s")


def _driver_encoder(tensor: TensorMap) -> Encode:
    (inner, _, *outer), (box_inner, _, *box_outer) = tensor.shape, tensor.box
    rank, encode_tiled = len(tensor.shape), _library().cuTensorMapEncodeTiled
    pack_shape, pack_box = struct.Struct(f"{rank}Q").pack, struct.Struct(f"{rank}I").pack
    strides = struct.pack(f"{rank - 1}Q", *tensor.strides)
    steps = pack_box(*[1] * rank)
    rest = steps, _NOT_INTERLEAVED, _SWIZZLES[box_inner], _PROMOTE_128_BYTES, _FILL_WITH_ZEROS

    def encode(address: int, size: int, box_size: int) -> bytes:
        shape, box = pack_shape(inner, size, *outer), pack_box(box_inner, box_size, *box_outer)
        storage = _Storage()
        skip = -ctypes.addressof(storage) % 64
        target, base = ctypes.byref(storage, skip), ctypes.c_void_p(address)
        if status := encode_tiled(target, _BYTES, rank, base, shape, strides, box, *rest):
            checked((driver.CUresult(status),))
        return storage.raw[skip : skip + 128]

    return encode


@functools.cache
def _address_is_first_word() -> bool:
    """Whether a map's address is its first word and changes nothing else.

    That layout is not documented, so it is confirmed against the driver's own encoding.
    """
    encode = _driver_encoder(TensorMap((128, 64), (128,), (128, 8)))
    addresses = 0x200, 0x7FFF_FFFF_FDF0
    maps = [encode(address, 64, 8) for address in addresses]
    return maps == [_ADDRESS_AND_REST.pack(address, maps[0][8:]) for address in addresses]


@functools.lru_cache(maxsize=256)
def map_encoder(tensor: TensorMap) -> Callable[[int, int], Callable[[int], bytes]]:
    """From the second sizes of `tensor` and of a box, to a function from an address to the map.

    The driver is called only for sizes that were not used lately.
    """
    encode, pack, can_patch = (
        _driver_encoder(tensor),
        _ADDRESS_AND_REST.pack,
        _address_is_first_word(),
    )

    @functools.lru_cache(maxsize=KEPT_SIZES)
    def with_sizes(size: int, box_size: int) -> Callable[[int], bytes]:
        if not can_patch:
            return lambda address: encode(address, size, box_size)
        rest = encode(0x200, size, box_size)[8:]
        return lambda address: pack(address, rest)

    return with_sizes
