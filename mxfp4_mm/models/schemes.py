"""What a checkpoint's `quantization_config` says of each layer that its files hold quantized."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import translate
from typing import Any, NamedTuple

from mxfp4_mm.errors import InputError, Mxfp4Error, UnsupportedError
from mxfp4_mm.format import BLOCK

Config = Mapping[str, Any]
MXFP4, FP8 = "MXFP4 weights", "FP8 weights"
EXPERT_CLASSES = ("RoutedExperts", "FusedMoE", "Linear", "Module")  # what configs call an expert
_OUTPUTS = "quantized outputs"
_MALFORMED = AttributeError, KeyError, TypeError


class Rule(NamedTuple):
    """How a layer is quantized. Anything that we cannot run is in words, for the refusal."""

    weights: str  # MXFP4, FP8, or what else they are
    block: Sequence[int] = (0, 0)  # the rows and columns that share an FP8 scale; 0 is all
    activations: str = "bf16"
    other_activations: str | None = None


Rules = dict[str, Rule | None]  # None leaves a layer as floats


def refusal(what: str) -> UnsupportedError:
    return UnsupportedError(f"cannot run this checkpoint faithfully, since it has {what}")


def _compiled(name: str) -> re.Pattern[str]:
    try:
        return re.compile(name[3:] if name.startswith("re:") else translate(name))
    except re.error as error:
        raise InputError(f"the config has a bad pattern, {name!r}: {error}") from error


def _patterns(names: Iterable[str]) -> dict[str, re.Pattern[str]]:
    return {name: _compiled(name) for name in names if re.search(r"^re:|[*?\[]", name)}


class Scheme:
    """Rules by a layer's name, by a pattern or by a class, which count in that order."""

    def __init__(self, rules: Rules, excluded: Iterable[str] = ()) -> None:
        self.rules, self.excluded = rules, {*excluded}
        self._patterns, self._exclusions = _patterns(rules), _patterns(self.excluded)

    def excludes(self, name: str) -> bool:
        return name in self.excluded or any(p.match(name) for p in self._exclusions.values())

    def rule(self, names: Sequence[str], classes: Sequence[str]) -> Rule | None:
        """For a layer that goes by all these names."""
        found = [name for name in names if name in self.rules]
        found += [text for text, p in self._patterns.items() if any(map(p.match, names))]
        found += [name for name in classes if name in self.rules]
        return self.rules[found[0]] if found else None

    def exact_floats(self) -> dict[str, Rule]:
        """We save an MXFP4 layer that a format cannot hold as floats: excluded, but with a rule."""
        named = ((name, rule) for name, rule in self.rules.items() if name in self.excluded)
        return {name: rule for name, rule in named if rule and rule.weights == MXFP4}


def _has(spec: Config, **wanted: Any) -> bool:
    return all(spec.get(key) == value for key, value in wanted.items())


def _fp4(group: Any, is_e8m0: bool) -> str:
    if group == 16 and not is_e8m0:
        return "NVFP4 weights, with a group size of 16 and FP8 scales"
    if group != BLOCK:
        return f"a group size of {group}, where MXFP4 has {BLOCK}"
    return MXFP4 if is_e8m0 else "FP4 weights whose scales are not E8M0"


def _quark_stages(spec: Any) -> list[Config]:
    return (spec if isinstance(spec, list) else [spec]) if spec else []


def _quark_rule(layer: Config | None, is_cached: bool = False) -> Rule | None:
    """`is_cached` says that its outputs are quantized only on their way into attention."""
    if not layer or not (stages := _quark_stages(layer.get("weight"))):
        return None
    weight, is_alone = stages[0], len(stages) == 1
    if layer.get("bias") or (layer.get("output_tensors") and not is_cached):
        return Rule(f"{_OUTPUTS} or biases")
    if is_alone and str(weight.get("dtype")).startswith("fp8"):
        blocks: dict[Any, Any] = {
            "per_channel": (0, 1) if weight.get("ch_axis") else (1, 0),
            "per_group": (1, weight.get("group_size")),
            "per_block": weight.get("block_size"),
        }
        return Rule(FP8, blocks.get(weight.get("qscheme")) or (0, 0))
    if weight.get("dtype") != "fp4":
        return Rule(f"{weight.get('dtype')} weights")
    if weight.get("ch_axis") not in (None, -1, 1):
        return Rule("FP4 weights whose groups do not lie along the inputs")
    rule = Rule(_fp4(weight.get("group_size"), is_alone and _has(weight, scale_format="e8m0")))
    if not (stages := _quark_stages(layer.get("input_tensors"))):
        return rule
    inputs, is_dynamic = stages[0], len(stages) == 1 and stages[0].get("is_dynamic")
    roundings = {inputs.get("scale_calculation_mode"), inputs.get("round_method")}
    roundings -= {None, "even", "half_even"}
    if is_dynamic and _has(inputs, dtype="fp8_e4m3", qscheme="per_channel"):
        return rule._replace(activations="fp8")
    is_mx = _has(inputs, dtype="fp4", qscheme="per_group", group_size=BLOCK, scale_format="e8m0")
    if is_dynamic and is_mx and not roundings:
        return rule._replace(activations="mxfp4")
    kind = "dynamic" if inputs.get("is_dynamic") else "static"
    words = f"{kind} {inputs.get('qscheme')} {inputs.get('dtype')} activations"
    words += "".join(
        f", rounded by the rule {rounding!r}" for rounding in sorted(map(str, roundings))
    )
    return rule._replace(other_activations=words)


def _quark_rules(config: Config) -> Rules:
    cached = {*(config.get("kv_cache_quant_config") or ())}
    cached |= {*((config.get("export") or {}).get("kv_cache_group") or ())}
    in_cache = [*map(_compiled, cached), re.compile(r".*(q_proj|q_a_proj|wq_[ab])$")]
    rules = {
        name: _quark_rule(layer, bool(cached) and any(p.match(name) for p in in_cache))
        for key in ("layer_quant_config", "layer_type_quant_config")
        for name, layer in (config.get(key) or {}).items()
    }
    return rules | {"Module": _quark_rule(config["global_quant_config"])}


def _tensors_rule(group: Config, layout: Any) -> Rule | None:
    if not (weights := group.get("weights")):
        return None
    if group.get("output_activations"):
        return Rule(_OUTPUTS)
    if not weights.get("symmetric", True):
        return Rule("asymmetric weights")
    if _has(weights, type="float", num_bits=8):
        columns = weights.get("group_size") if _has(weights, strategy="group") else 0
        rows = int(weights.get("strategy") in ("group", "channel"))
        return Rule(FP8, weights.get("block_structure") or (rows, columns))
    if not _has(weights, type="float", num_bits=4):
        return Rule(f"{weights.get('num_bits')}-bit {weights.get('type')} weights")
    is_e8m0 = "nvfp4" not in str(group.get("format") or layout)
    rule = Rule(
        _fp4(weights.get("group_size"), is_e8m0 and weights.get("strategy") in (None, "group"))
    )
    if not (inputs := group.get("input_activations")):
        return rule
    if inputs.get("symmetric", True) and _has(inputs, type="float", dynamic=True):
        if _has(inputs, num_bits=4, strategy="group", group_size=BLOCK):
            return rule._replace(activations="mxfp4")
        if _has(inputs, num_bits=8, strategy="token"):
            return rule._replace(activations="fp8")
    kind = f"{'dynamic' if inputs.get('dynamic') else 'static'} per-{inputs.get('strategy')}"
    words = f"{kind} {inputs.get('num_bits')}-bit {inputs.get('type')} activations"
    return rule._replace(other_activations=words)


def _tensors_rules(config: Config) -> Rules:
    rules: Rules = {}
    for group in (config.get("config_groups") or {}).values():
        for target in group["targets"]:
            rules.setdefault(target, _tensors_rule(group, config.get("format")))
    if not rules:
        raise InputError("the config names no quantized layer: its config_groups are empty")
    return rules


def checkpoint_activations(entry: Config) -> str | None:
    """The `activations` that one entry of a checkpoint's config asks for.

    An entry is one of Quark's layer configs, or one of compressed-tensors' config groups. The
    result is None unless its weights are MXFP4. Activations that we do not have, and quantized
    outputs, raise an `UnsupportedError`.
    """
    try:
        rule = _tensors_rule(entry, None) if "weights" in entry else _quark_rule(entry)
    except _MALFORMED as error:
        raise InputError(f"entry: cannot read this part of a config: {error!r}") from error
    if rule and rule.weights.startswith(_OUTPUTS):
        raise UnsupportedError(f"the checkpoint asks for {rule.weights}")
    if rule is None or rule.weights != MXFP4:
        return None
    if rule.other_activations:
        raise UnsupportedError(f"the checkpoint asks for {rule.other_activations}")
    return rule.activations


def _fp8_rules(config: Config) -> Rules:
    """DeepSeek-V4's format, which says nothing of its experts' activations."""
    rules: Rules = {"Module": Rule(FP8, config.get("weight_block_size") or (0, 0))}
    if config.get("expert_dtype") == "fp4" or config.get("store_dtype") == "mxfp4":
        is_nvfp4 = str(config.get("moe_quant_algo")).upper() == "NVFP4"
        rules[EXPERT_CLASSES[0]] = Rule(_fp4(16, False) if is_nvfp4 else MXFP4)
    return rules


def _auto_round_rule(layer: Config) -> Rule | None:
    bits, input_bits = layer["bits"], layer.get("act_bits") or 16
    if bits >= 16:
        return None
    if "mx_fp" not in layer.get("data_type", "int") or bits not in (4, 8):
        return Rule(f"{bits}-bit {layer.get('data_type', 'int')} weights")
    if bits == 8:
        return Rule(FP8, (1, layer["group_size"]))
    rule = Rule(_fp4(layer["group_size"], True), activations="mxfp4" if input_bits == 4 else "bf16")
    is_known = input_bits == 4 or input_bits >= 16
    return rule if is_known else rule._replace(other_activations=f"{input_bits}-bit activations")


def _auto_round_rules(config: Config) -> Rules:
    layers = {**(config.get("extra_config") or {}), "Module": {}}
    return {
        f"re:.*{name}" if re.search(r"[*+?\\^$|(\[]", name) else name: _auto_round_rule(
            {**config, **own}
        )
        for name, own in layers.items()
    }


_RULES: dict[Any, Callable[[Config], Rules]] = {
    "quark": _quark_rules,
    "compressed-tensors": _tensors_rules,
    "auto-round": _auto_round_rules,
    **dict.fromkeys(("mxfp4", "gpt_oss_mxfp4"), lambda config: {"Module": Rule(MXFP4)}),
    **dict.fromkeys(("fp8", "deepseek_v4_fp8"), _fp8_rules),
}


def _require_plain_weights(config: Config) -> None:
    """Refuse what changes every layer, whatever its own rule."""
    online = "online_r1_rotation", "online_config", "r3", "r4"
    if any(step.get(key) for step in _quark_stages(config.get("algo_config")) for key in online):
        raise refusal("rotations at run time")
    if (layout := (config.get("export") or {}).get("weight_format")) not in (
        None,
        "real_quantized",
    ):
        raise refusal(f"weights in the format {layout}, which are not packed")
    transforms = ((config.get("transform_config") or {}).get("config_groups") or {}).values()
    places = {step.get("location") for each in transforms for step in each.get("apply") or ()}
    if places - {"weight_input", "weight_output"}:  # those two are folded into the weights
        raise refusal("rotations at run time, in its transform_config")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise refusal("weights that are compressed for sparsity")


def is_mxfp4(config: Config) -> bool:
    """Whether it has a rule for MXFP4 weights. A config that we cannot read is not ours."""
    try:
        rules = _RULES[config["quant_method"]](config)
    except (Mxfp4Error, *_MALFORMED):
        return False
    return any(rule and rule.weights == MXFP4 for rule in rules.values())


def read_scheme(config: Config) -> Scheme:
    try:
        if (method := config.get("quant_method")) not in _RULES:
            raise refusal(f"the quant_method {method!r}, and not one of {', '.join(_RULES)}")
        rules = _RULES[method](config)
        if MXFP4 not in (kinds := [rule.weights for rule in rules.values() if rule]):
            raise refusal(f"{kinds[-1] if kinds else 'no quantized weights'}, and no MXFP4")
        _require_plain_weights(config)
        return Scheme(rules, config.get("exclude") or config.get("ignore") or ())
    except _MALFORMED as error:
        raise InputError(f"cannot read the config of this checkpoint: {error!r}") from error
