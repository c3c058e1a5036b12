import functools
import importlib
import os
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

from mxfp4_mm.harness.worker import Runner, Worker
from mxfp4_mm.runtime.plugins import PLUGINS
from mxfp4_mm.runtime.variables import VARIABLES, forget_settings
from mxfp4_mm.strategies.registry import STRATEGIES

ROOT = Path(__file__).parent.parent
GOLDEN = os.environ.get("MXFP4_GOLDEN_DIR")  # holds quant.npz, layout.npz and gemm.npz
# `MXFP4_STRATEGY=asm pytest tests/test_submission.py` puts that strategy through the task's shapes.
USERS_VARIABLES = {name: os.environ[name] for name in VARIABLES if name in os.environ}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    has_gpu = torch.cuda.is_available()
    if item.get_closest_marker("gpu") and not has_gpu:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("hopper") and not (
        has_gpu and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)
    ):
        pytest.skip("needs an H100 or H200")
    if item.get_closest_marker("hopper") and USERS_VARIABLES.get("MXFP4_ARCH"):
        pytest.skip("MXFP4_ARCH hides Hopper's instructions")


@functools.cache
def load_golden(name):
    cases = {}
    with np.load(Path(GOLDEN, f"{name}.npz")) as arrays:
        for key, array in arrays.items():
            case, field = key.split(".")
            if array.dtype == np.uint16:
                tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
            else:
                tensor = torch.from_numpy(array)
            cases.setdefault(case, {})[field] = tensor
    return cases


@pytest.fixture(scope="session")
def golden():
    """`golden("quant" | "layout" | "gemm")` gives {case: {field: tensor}} made by aiter."""
    if not GOLDEN:
        pytest.skip("aiter's golden vectors are absent; set MXFP4_GOLDEN_DIR")
    return load_golden


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    """No test sees the user's variables or tuning table unless it asks for them."""
    for name in set(VARIABLES) - {"MXFP4_CACHE_DIR", "MXFP4_ARCH"}:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    forget_settings()
    yield
    for name in [name for name, plugin in PLUGINS.items() if plugin.entry is None]:
        del PLUGINS[name], STRATEGIES[name]  # from register_strategy


@pytest.fixture
def users_environment(clean_environment, monkeypatch):
    for name, value in USERS_VARIABLES.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def cli(monkeypatch, capfd):
    """Run the command in this process. Gives (exit code, stdout, stderr)."""
    from mxfp4_mm.cli.app import main

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["mxfp4-mm", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capfd.readouterr()

    return run


@pytest.fixture
def in_process(monkeypatch):
    """Run the workers' jobs here, where they see this test's patches and start at once."""
    monkeypatch.setattr(Worker, "run", lambda self, *job: Runner().run(*job))
    for name in ("submission", "task", "reference", "utils"):  # which a file's job replaces
        monkeypatch.setitem(sys.modules, name, importlib.import_module(name))


@pytest.fixture
def plugin(monkeypatch, tmp_path):
    """`plugin(name, text)` writes a file and adds it to MXFP4_PLUGINS."""

    def add(name, text):
        (path := tmp_path / name).write_text(textwrap.dedent(text))
        listed = os.environ.get("MXFP4_PLUGINS", "")
        monkeypatch.setenv("MXFP4_PLUGINS", f"{listed}{os.pathsep}{path}")
        return path

    return add
