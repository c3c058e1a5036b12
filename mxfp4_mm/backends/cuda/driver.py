"""Load compiled kernels, launch them, and encode tensor maps.

Launches and encoding go through ctypes, because cuda-bindings takes several microseconds to convert
the arguments. A launch has its buffer to itself while it lasts, so threads need no lock.
"""

import ctypes
import functools
import os
import struct
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from mxfp4_mm.backends.cuda.config import Build, Launch
from mxfp4_mm.backends.cuda.nvrtc import cached_cubin, checked
from mxfp4_mm.target import Target

_THREAD = threading.local()
_FUNCTIONS: dict[tuple[Build, int], Any] = {}
_LOADING = threading.Lock()
_MAX_THREADS = 32

# The parts of a CUlaunchConfig that stay the same: the block and its shared bytes, which follow the
# grid; and the attributes and their number, which follow the stream. "N" is 64 bits.
_BLOCK, _ATTRIBUTES, _CONFIG_BYTES = struct.Struct("4I"), struct.Struct("NI"), 64


@functools.cache
def _driver() -> Any:
    from cuda.bindings import driver

    return driver


@functools.cache
def _dependent_launch() -> Any:
    attribute, names = _driver().CUlaunchAttribute(), _driver().CUlaunchAttributeID
    attribute.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def use_context(device: int) -> None:
    """Give this thread the context of torch's current device. A new thread has none."""
    if getattr(_THREAD, "device", None) != device:
        driver = _driver()
        checked(driver.cuInit(0))
        context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device))))
        checked(driver.cuCtxSetCurrent(context))
        _THREAD.device = device


def load_kernels(builds: Iterable[Build], device: int, cache_dir: str | None) -> None:
    """Compile in parallel whichever of `builds` is not on `device` yet, and load it."""
    use_context(device)
    driver = _driver()
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    carveout = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT

    def load(build: Build) -> None:
        use_context(device)
        module = checked(driver.cuModuleLoadData(cached_cubin(build, cache_dir)))
        function = checked(driver.cuModuleGetFunction(module, f"mxfp4_{build.name}".encode()))
        checked(driver.cuFuncSetAttribute(function, limit, build.shared_bytes))
        checked(driver.cuFuncSetAttribute(function, carveout, build.carveout))
        _FUNCTIONS[build, device] = function

    # NVRTC, and the driver where it translates PTX, run without the interpreter's lock.
    with _LOADING, ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        [*pool.map(load, (b for b in dict.fromkeys(builds) if (b, device) not in _FUNCTIONS))]


def launcher(build: Build, target: Target) -> Launch:
    """The launch of a loaded kernel. Where it can, it starts before the one ahead has ended."""
    handle = ctypes.c_void_p.from_param(int(_FUNCTIONS[build, target.device.index]))
    launch_kernel = _library().cuLaunchKernelEx
    layout = struct.Struct(f"3I20sN24s{build.arguments.size}s")
    block = _BLOCK.pack(build.threads, 1, 1, build.shared_bytes)
    attributes = _ATTRIBUTES.pack(
        _dependent_launch().getPtr(), target.capabilities.dependent_launch
    )
    pack_into = layout.pack_into
    spare: list[tuple[bytearray, Any, Any]] = []

    def new_buffer() -> tuple[bytearray, Any, Any]:
        """Room for the configuration and the arguments, and the driver's way to each."""
        memory = bytearray(layout.size)
        start = ctypes.c_char.from_buffer(memory)
        arguments = ctypes.c_void_p(ctypes.addressof(start) + _CONFIG_BYTES)
        return memory, ctypes.byref(start), ctypes.byref(arguments)

    def launch(stream: int, arguments: bytes, x: int, y: int, z: int) -> None:
        try:
            memory, config, parameters = buffer = spare.pop()
        except IndexError:
            memory, config, parameters = buffer = new_buffer()
        pack_into(memory, 0, x, y, z, block, stream, attributes, arguments)
        status = launch_kernel(config, handle, parameters, None)
        spare.append(buffer)  # the driver has copied it
        if status:
            checked((_driver().CUresult(status),))

    return launch


class TensorMap(NamedTuple):
    """A tensor of bytes, which a kernel copies in boxes with a swizzle as wide as their rows."""

    shape: tuple[int, ...]  # innermost first
    strides: tuple[int, ...]  # of all but the innermost
    box: tuple[int, ...]


_SWIZZLES = {64: 2, 128: 3}  # CUtensorMapSwizzle
_BYTES, _NOT_INTERLEAVED, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 0, 2, 0
_Storage = ctypes.c_char * 192  # holds a map at a multiple of 64
_ADDRESS_AND_REST = struct.Struct("N120s")


def _encode(tensor: TensorMap, address: int) -> bytes:
    rank, storage = len(tensor.shape), _Storage()
    skip = -ctypes.addressof(storage) % 64
    status = _library().cuTensorMapEncodeTiled(
        ctypes.byref(storage, skip),
        _BYTES,
        rank,
        ctypes.c_void_p(address),
        struct.pack(f"{rank}N", *tensor.shape),
        struct.pack(f"{rank - 1}N", *tensor.strides),
        struct.pack(f"{rank}I", *tensor.box),
        struct.pack(f"{rank}I", *[1] * rank),
        _NOT_INTERLEAVED,
        _SWIZZLES[tensor.box[0]],
        _PROMOTE_128_BYTES,
        _FILL_WITH_ZEROS,
    )
    if status:
        checked((_driver().CUresult(status),))
    return storage.raw[skip : skip + 128]


@functools.cache
def _address_is_first_word() -> bool:
    """Whether a map's address is its first word and changes nothing else.

    That layout is not documented, so it is confirmed against the driver's own encoding.
    """
    tensor, addresses = TensorMap((128, 64), (128,), (128, 8)), (0x200, 0x7FFF_FFFF_FDF0)
    maps = [_encode(tensor, address) for address in addresses]
    return maps == [_ADDRESS_AND_REST.pack(address, maps[0][8:]) for address in addresses]


def map_encoder(tensor: TensorMap) -> Callable[[int], bytes]:
    """A function from the address of `tensor` to the 128 bytes of its map."""
    if not _address_is_first_word():
        return functools.partial(_encode, tensor)
    pack, rest = _ADDRESS_AND_REST.pack, _encode(tensor, 0x200)[8:]
    return lambda address: pack(address, rest)


def no_map(tensor: TensorMap) -> Callable[[int], bytes]:
    """In the place of `map_encoder`, for a GPU that has no TMA."""
    return lambda address: b""
