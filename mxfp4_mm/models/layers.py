"""The problems that a transformers model's layers would pose, read from its config alone."""

from typing import Any

import torch

from mxfp4_mm.errors import InputError, UnsupportedError, describe_error
from mxfp4_mm.experts import MXFP4Experts
from mxfp4_mm.layer import MXFP4Linear
from mxfp4_mm.models.conversion import convert, has_transformers_5
from mxfp4_mm.problem import Problem


def model_problems(name: str, activations: str | None, dtype: Any) -> list[Problem]:
    """Each distinct one, with the rows of one token as its M."""
    if not has_transformers_5():
        raise UnsupportedError("--model needs transformers 5: the `models` extra has it")
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        vars(config).pop("quantization_config", None)
        known = [getattr(transformers, each, None) for each in config.architectures or ()]
        with torch.device("meta"):
            model = next(filter(None, known), transformers.AutoModel.from_config)(config)
    except (OSError, ValueError) as error:
        raise InputError(f"--model: cannot read {name}: {describe_error(error)}") from error
    convert(model, activations=activations or "bf16", progress=False)
    dtype = dtype or (torch.float16 if config.dtype is torch.float16 else torch.bfloat16)
    choices = getattr(config.get_text_config(), "num_experts_per_tok", None) or 1
    problems = [
        problem.at(choices if problem.operation.grouped else 1)
        for layer in model.modules()
        if isinstance(layer, MXFP4Linear | MXFP4Experts)
        for problem in layer.problems(dtype)
    ]
    if not problems:
        raise InputError(f"--model: {name} has no layer that `convert` takes")
    return list(dict.fromkeys(problems))
