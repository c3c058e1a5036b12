"""What a saved run says of where and how it was made."""

import importlib
import importlib.metadata
import platform
from datetime import UTC, datetime
from typing import Any

import torch

import mxfp4_mm
from mxfp4_mm.backends.aiter.backend import aiter_is_installed
from mxfp4_mm.backends.base import is_installed
from mxfp4_mm.problem import Settings
from mxfp4_mm.runtime.plugins import PLUGINS
from mxfp4_mm.target import Target


def _aiter_version() -> str | None:
    """Without importing aiter, which may start its compiler."""
    if not aiter_is_installed():
        return None
    names = ("amd-aiter", "aiter")
    found = (each for name in names for each in importlib.metadata.distributions(name=name))
    return next((distribution.version for distribution in found), "unknown")


def versions() -> dict[str, str | None]:
    return {
        "mxfp4_mm": mxfp4_mm.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": importlib.import_module("triton").__version__ if is_installed("triton") else None,
        "rocm": torch.version.hip,
        "cuda": torch.version.cuda,
        "aiter": _aiter_version(),
    }


def provenance(target: Target, settings: Settings) -> dict[str, Any]:
    return {
        "device": target.name,
        "arch": target.arch,
        "compute_units": target.compute_units,
        "torch": str(torch.__version__),
        "versions": versions(),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "settings": {
            "strategy": settings.strategy,
            "backend": settings.backend,
            "asm_max_m": settings.asm_max_m,
            "asm_tile": "{}x{}".format(*settings.asm_tile),
            "config_csv": str(getattr(settings.tile_rows, "path", "")) or None,
            "plugins": {name: plugin.file for name, plugin in PLUGINS.items()},
            "tuned_shapes": len(settings.tuned),
            "raced_shapes": len(settings.winners),
        },
    }
