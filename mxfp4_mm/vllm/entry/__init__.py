"""The entry point, which every vLLM process calls wherever the package is installed.

It is installed as `mxfp4_mm_vllm`, so that reading the variable does not import the package.
"""

import os


def register() -> None:
    value = os.environ.get("VLLM_MXFP4_MM", "").strip()
    if value == "1":
        from mxfp4_mm.vllm import install

        install()
    elif value not in ("", "0"):
        raise ValueError(f"VLLM_MXFP4_MM: expected 0 or 1, got {value!r}")
