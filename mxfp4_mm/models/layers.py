"""The problems that a transformers model's layers would pose, read from its config alone."""

from typing import Any

import torch

from mxfp4_mm.errors import InputError, UnsupportedError, describe_error
from mxfp4_mm.experts import MXFP4Experts
from mxfp4_mm.layer import MXFP4Linear
from mxfp4_mm.models.conversion import convert, has_transformers_5
from mxfp4_mm.models.schemes import MXFP4, is_mxfp4, read_scheme
from mxfp4_mm.problem import Problem


def _own_activations(stored: Any) -> list[str]:
    """Those that an MXFP4 checkpoint's layers run with, or `convert`'s default."""
    rules = read_scheme(stored).rules.values() if stored and is_mxfp4(stored) else ()
    return sorted({it.activations for it in rules if it and it.weights == MXFP4}) or ["bf16"]


def model_problems(name: str, activations: str | None, dtype: Any) -> list[Problem]:
    """Each distinct one, with the rows of one token as its M."""
    if not has_transformers_5():
        raise UnsupportedError("--model needs transformers 5: the `models` extra has it")
    import transformers

    from mxfp4_mm.models.loading_config import set_config, stored_config

    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        modes = [activations] if activations else _own_activations(stored_config(config))
        set_config(config, None)
        known = [getattr(transformers, each, None) for each in config.architectures or ()]
        with torch.device("meta"):
            model = next(filter(None, known), transformers.AutoModel.from_config)(config)
    except (OSError, ValueError) as error:
        raise InputError(f"--model: cannot read {name}: {describe_error(error)}") from error
    convert(model, activations="bf16", progress=False)
    dtype = dtype or (torch.float16 if config.dtype is torch.float16 else torch.bfloat16)
    choices = getattr(config.get_text_config(), "num_experts_per_tok", None) or 1
    problems = [
        problem.at(choices if problem.operation.grouped else 1)._replace(
            operation=problem.operation.rounding_to(mode)
        )
        for mode in modes
        for layer in model.modules()
        if isinstance(layer, MXFP4Linear | MXFP4Experts)
        for problem in layer.problems(dtype)
    ]
    if not problems:
        raise InputError(f"--model: {name} has no layer that `convert` takes")
    return list(dict.fromkeys(problems))
