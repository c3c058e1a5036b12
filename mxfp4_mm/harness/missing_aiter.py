"""A stand-in for an aiter that is not installed. Many files import it and then call none of it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from typing import Any

import torch

_DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "u8": torch.uint8,
    "i32": torch.int32,
    "fp4x2": torch.float4_e2m1fn_x2,
    "fp8_e8m0": torch.float8_e8m0fnu,
}


class MissingAiter:
    """Any of its modules or names. Each use of one gives an error with this class's name in it."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __repr__(self) -> str:
        return f"MissingAiter({self._path})"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if self._path.endswith(".dtypes") and name in _DTYPES:
            return _DTYPES[name]
        return MissingAiter(f"{self._path}.{name}")

    def __call__(self, *given: Any, **named: Any) -> Any:
        raise NotImplementedError(repr(self))

    __getitem__ = __call__  # a launch of one of its Triton kernels


class _Importer:
    def find_spec(self: Any, name: str, *more: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.split(".")[0] == "aiter" else None

    def create_module(self, spec: ModuleSpec) -> MissingAiter:
        return MissingAiter(spec.name)

    def exec_module(self, module: MissingAiter) -> None:
        """It has no code."""


@contextmanager
def importable_aiter() -> Iterator[None]:
    sys.meta_path.insert(0, importer := _Importer())
    try:
        yield
    finally:
        sys.meta_path.remove(importer)
        for name in [n for n, each in sys.modules.items() if type(each) is MissingAiter]:
            del sys.modules[name]
