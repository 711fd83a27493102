"""Adds LoRA adapters to a model. Plain adapters on linear layers do not require peft."""

from __future__ import annotations

import re
from typing import Any

import torch
import torch.nn.functional as F
from job_spec import JobSpec, ModelError, describe_exception
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

ALL_LINEAR = "all-linear"
# The keys of adapter_config.json that `add_plain_adapters` implements, or that do not affect memory.
PLAIN_KEYS = {
    *("r", "target_modules", "lora_dropout", "lora_alpha", "use_rslora", "fan_in_fan_out", "init_lora_weights"),
    *("peft_type", "peft_version", "task_type", "base_model_name_or_path", "revision", "auto_mapping"),
    *("inference_mode", "megatron_core", "qalora_group_size"),
}
PLAIN_TASKS = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION")  # For the others, peft also trains the head.


class LoraLinear(nn.Module):  # type: ignore[misc, unused-ignore]
    """Runs the operators of peft's LoRA layer, whose matrices are in fp32."""

    def __init__(self, base_layer: Any, rank: int, dropout: float) -> None:
        super().__init__()
        shape = base_layer.weight.shape
        output_count, input_count = reversed(shape) if isinstance(base_layer, Conv1D) else shape
        self.base_layer = base_layer
        self.dropout = dropout
        self.lora_A = nn.Parameter(torch.empty(rank, input_count, dtype=torch.float32))
        self.lora_B = nn.Parameter(torch.empty(output_count, rank, dtype=torch.float32))
        nn.init.normal_(self.lora_A, std=input_count**-0.5)
        nn.init.zeros_(self.lora_B)

    @property
    def weight(self) -> Any:
        return self.base_layer.weight

    @property
    def bias(self) -> Any:
        return self.base_layer.bias

    def forward(self, x: Tensor) -> Any:
        result = self.base_layer(x)
        dtype = result.dtype
        x = x.to(self.lora_A.dtype)
        scaling = 2.0
        result = result + F.linear(F.linear(F.dropout(x, self.dropout), self.lora_A), self.lora_B) * scaling
        return result.to(dtype)


def get_output_embedding(model: Any) -> Any:
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def get_adapter_options(spec: JobSpec) -> dict[str, Any]:
    """Returns the arguments of peft.LoraConfig."""
    if spec.adapter_config is None:
        targets = ALL_LINEAR if spec.lora_targets in ([], [ALL_LINEAR]) else list(spec.lora_targets)
        return {"r": spec.lora_rank, "target_modules": targets, "lora_dropout": spec.lora_dropout}
    options = {"r": 8, **spec.adapter_config, "inference_mode": False, "init_lora_weights": True}
    if options.get("peft_type", "LORA") != "LORA":
        raise ModelError("unsupported_model", f'the adapter\'s "peft_type" is {options["peft_type"]}; expected LORA')
    if not isinstance(options["r"], int) or options["r"] < 1:
        raise ModelError("invalid_config", f'the adapter\'s "r" is {options["r"]}, but must be a positive integer')
    return options


def matches_target(name: str, target: str) -> bool:
    return name == target or name.endswith(f".{target}")


def select_modules(model: Any, targets: str | list[str]) -> dict[str, Any]:
    """Applies peft's rules: a string is a regular expression, and a list holds suffixes of module names."""
    modules = dict(model.named_modules())
    if targets == ALL_LINEAR:
        output_embedding = get_output_embedding(model)
        return {
            name: module
            for name, module in modules.items()
            if isinstance(module, (nn.Linear, Conv1D)) and module is not output_embedding
        }
    if isinstance(targets, str):
        return {name: module for name, module in modules.items() if re.fullmatch(targets, name)}
    suffixes = tuple(f".{target}" for target in targets)
    return {name: module for name, module in modules.items() if f".{name}".endswith(suffixes)}


def has_fused_experts(model: Any) -> bool:
    """peft can adapt the 3D weights of experts, and then materializes each adapted weight in the forward pass."""
    return any(parameter.dim() == 3 and ".experts." in name for name, parameter in model.named_parameters())


def add_plain_adapters(model: Any, modules: dict[str, Any], options: dict[str, Any]) -> None:
    model.requires_grad_(False)
    for name, module in modules.items():
        parent_name, _, attribute = name.rpartition(".")
        adapter = LoraLinear(module, options["r"], options.get("lora_dropout") or 0.0)
        setattr(model.get_submodule(parent_name), attribute, adapter)


def add_peft_adapters(model: Any, options: dict[str, Any]) -> None:
    try:
        import peft
    except ImportError as error:
        message = f"this LoRA configuration requires the package peft ({describe_exception(error)})"
        raise ModelError("missing_package", message, "peft") from error
    known_options = {key: value for key, value in options.items() if key in peft.LoraConfig.__dataclass_fields__}
    if options.get("task_type") not in PLAIN_TASKS:
        heads = [name for name in ("classifier", "score", "qa_outputs") if hasattr(model, name)]
        known_options["modules_to_save"] = sorted({*(options.get("modules_to_save") or ()), *heads})
    try:
        peft.inject_adapter_in_model(peft.LoraConfig(**known_options), model)
    except (TypeError, ValueError) as error:
        raise ModelError("invalid_option", f"peft rejects the adapter: {describe_exception(error)}") from error
    for name, parameter in model.named_parameters():
        if "lora_" in name:  # As get_peft_model does.
            parameter.data = parameter.data.float()


def add_adapters(model: Any, spec: JobSpec) -> tuple[int, list[str]]:
    """Freezes `model` and adds the adapters of `spec`. Returns their rank and the names of the adapted layers."""
    options = get_adapter_options(spec)
    targets = options.get("target_modules") or []
    modules = select_modules(model, targets)
    has_plain_options = options.get("task_type") in PLAIN_TASKS and all(
        key in PLAIN_KEYS or not value or value == "none" for key, value in options.items()
    )
    may_adapt_experts = has_fused_experts(model) and (
        isinstance(targets, str) or not all(any(matches_target(n, t) and "attn" in n for n in modules) for t in targets)
    )
    if spec.adapter_config is None and not may_adapt_experts:
        for target in targets if isinstance(targets, list) else ():
            if not any(matches_target(name, target) for name in modules):
                names = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in select_modules(model, ALL_LINEAR)))
                message = f"--lora-targets: no layer is named '{target}'; expected {ALL_LINEAR} alone, or any of"
                raise ModelError("invalid_option", f"{message} {names}")
    has_plain_layers = modules and all(type(module) in (nn.Linear, Conv1D) for module in modules.values())
    if has_plain_options and has_plain_layers and not may_adapt_experts:
        add_plain_adapters(model, modules, options)
    else:
        add_peft_adapters(model, options)
    layer_names = (name.rpartition(".")[2] for name in modules)
    return options["r"], targets if isinstance(targets, list) and targets else list(dict.fromkeys(layer_names))
