"""What the plug-in writes in vLLM's log."""

import logging
import re

LOGGER = logging.getLogger("vllm.mxfp4_mm")  # under vLLM's, whose handler prints it
_SEEN: set[tuple[str, str]] = set()


def log_layer(name: str, outcome: str) -> None:
    """The first of the layers whose names differ only in their numbers speaks for the others."""
    if (kind := (re.sub(r"\d+", "", name), outcome)) in _SEEN:
        LOGGER.debug("%s %s", name, outcome)
    else:
        LOGGER.info("%s, the first of its kind, %s", name, outcome)
    _SEEN.add(kind)
