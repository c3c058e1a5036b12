"""Running anyone's host code as if a GPU were here, to see which Triton kernels it launches.

Tensors that are asked for on the GPU lie on the CPU. Triton compiles by its own path, under a
driver that claims the target, and a launch is recorded in the place of being run. This patches
torch and Triton for the whole process, so it is for a worker's.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from torch.overrides import TorchFunctionMode
from triton.compiler import CompiledKernel
from triton.runtime.autotuner import Autotuner

from mxfp4_mm.backends.triton.inspection import driver_of
from mxfp4_mm.backends.triton.interpreter import interpret
from mxfp4_mm.target import Target, target_of

_UNINITIALIZED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class SeenLaunch(NamedTuple):
    compiled: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]  # by name, without the constants
    is_trial: bool  # one that `triton.autotune` makes to time a configuration

    @property
    def programs(self) -> int:
        return math.prod(self.grid)


class _OnTheCpu(TorchFunctionMode):
    """Every tensor says that it is on the GPU. An uninitialized one is filled with a byte."""

    def __init__(self, fill: int) -> None:
        super().__init__()
        self.fill = fill

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            answers = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}
            if (field := getattr(func.__self__, "__name__", None)) in answers:
                return answers[field]
        operator = getattr(func, "default", func)
        if getattr(operator, "namespace", "aten") not in ("aten", "prims"):
            with self:  # a custom operator's code, which torch would run outside this mode
                keys = torch.DispatchKeySet(torch.DispatchKey.CUDA)
                return operator.redispatch(keys, *args, **kwargs)
        if name in ("cuda", "pin_memory"):
            return args[0]
        if name == "to" and args[1:] and isinstance(args[1], str | int | torch.device):
            args = (args[0], "cpu", *args[2:])
        if kwargs.get("device") not in (None, "meta", torch.device("meta")):
            kwargs["device"] = "cpu"
        result = func(*args, **kwargs)
        if name in _UNINITIALIZED and not result.is_meta:
            result.untyped_storage().fill_(self.fill)
        return result


def _torch_cuda(target: Target) -> dict[str, Any]:
    """The functions of `torch.cuda` that only ask about the GPU, or wait for it."""
    gpu = target.capabilities
    major, minor = divmod(int(target.arch[3:]) // (10 if gpu.vendor == "amd" else 1), 10)
    properties = SimpleNamespace(
        name=target.name,
        gcnArchName=target.arch,
        major=major,
        minor=minor,
        multi_processor_count=target.compute_units,
        warp_size=gpu.wave_size,
    )
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": properties,
        "get_device_name": target.name,
        "get_device_capability": (major, minor),
        "device": nullcontext(),
        "device_of": nullcontext(),
        **dict.fromkeys(("set_device", "synchronize")),
    }
    return {name: lambda *_, said=said, **__: said for name, said in answers.items()}


class AbsentGpu:
    """`launches` grows while it is `claimed`. If it `interprets`, they also compute."""

    # Code may keep a kernel's launcher from an earlier claim, so launchers look here.
    _present: "AbsentGpu"

    def __init__(self, target: Target, interprets: bool = False) -> None:
        self.target, self.interprets = target, interprets
        self.launches: list[SeenLaunch] = []
        self._is_tuning = False

    def _launch(self, kernel: Any, *given: Any) -> None:
        needed, most = kernel.metadata.shared, self.target.capabilities.shared_bytes
        if needed > most:
            raise triton.OutOfResources(needed, most, "shared memory")
        function, grid = kernel.src.fn, tuple(map(int, given[:3]))
        named = dict(zip(function.arg_names, given[-len(function.arg_names) :], strict=True))
        passed = {n: value for n, value in named.items() if kernel.src.signature[n] != "constexpr"}
        self.launches.append(SeenLaunch(kernel, grid, passed, self._is_tuning))
        if self.interprets and not self._is_tuning:
            interpret(function, grid, named)

    def _as_a_tie(self, call: Callable[[], object], quantiles: object) -> list[float]:
        """Nothing can be timed, so the autotuner takes the first configuration that fits."""
        with patch.object(self, "_is_tuning", True):
            call()
        return [1.0] * 3

    @contextmanager
    def claimed(self) -> Iterator[None]:
        def launcher(kernel: Any) -> Callable[..., None]:
            return lambda *given: AbsentGpu._present._launch(kernel, *given)

        is_amd = self.target.capabilities.vendor == "amd"
        with ExitStack() as stack:
            for change in (
                patch.object(AbsentGpu, "_present", self, create=True),
                patch.multiple(torch.cuda, **_torch_cuda(self.target)),
                patch.object(torch.version, "hip", "7.1.0" if is_amd else None),
                patch.object(triton.runtime.driver, "_active", driver_of(self.target)),
                patch.multiple(
                    CompiledKernel, run=property(launcher), _init_handles=lambda _: None
                ),
                patch.object(Autotuner, "do_bench", property(lambda _: self._as_a_tie)),
                # Those ties must not reach the cache that a real run would read.
                patch.object(Autotuner, "check_disk_cache", lambda _, key, configs, tune: tune()),
                patch("mxfp4_mm.backends.triton.launch.require_right"),  # which needs the GPU
                _OnTheCpu(fill=0xFF if self.interprets else 0),  # NaN, so that a gap shows
            ):
                stack.enter_context(change)
            target_of.cache_clear()
            stack.callback(target_of.cache_clear)
            yield
