"""A model with its training options applied. The tracer and the training trial on real devices both run it."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import torch
from fused_loss import fuse_loss
from job_spec import JobSpec, ModelError
from lora_adapters import add_adapters, get_output_embedding
from model_builder import build_model, find_block_stacks
from model_inputs import Batch, InputFactory
from torch import Tensor

AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "fp16-mixed": torch.float16}


class Job:
    """Builds the model on the current default device. `spec.quantize` is not applied."""

    def __init__(self, spec: JobSpec) -> None:
        self.spec = dataclasses.replace(spec, checkpointing=False, fused_loss=False)
        self.assumptions: dict[str, str] = {}  # By id. Each text completes "assumes ...".
        self.weight_dtype = torch.bfloat16 if spec.precision == "bf16" else torch.float32
        self.model, self.is_head_assumed = build_model(spec, self.weight_dtype, self.assumptions)
        self.architecture = type(self.model).__name__
        self.stacks = find_block_stacks(self.model)
        self.blocks = [block for stack in self.stacks for block in stack]
        self.inputs = InputFactory(self.model, spec, self.weight_dtype, self.assumptions)
        self.seq_len, self.image_size = self.inputs.seq_len, self.inputs.image_size
        self.supports_checkpointing = any(
            getattr(self.model, f"{prefix}supports_gradient_checkpointing", False) for prefix in ("", "_")
        )
        self.lora_rank, self.lora_targets = add_adapters(self.model, spec) if spec.uses_lora else (0, [])
        self.supports_fused_loss = self.is_causal_lm() and type(get_output_embedding(self.model)) is torch.nn.Linear
        self.model.train()
        self.add_options(spec)

    def add_options(self, spec: JobSpec) -> None:
        """Enables checkpointing and the fused loss, if `spec` has them and the current spec does not."""
        if spec.checkpointing and not self.spec.checkpointing:
            self.enable_checkpointing()
        if spec.fused_loss and not self.spec.fused_loss:
            if not self.supports_fused_loss:
                message = f"--fused-loss requires a causal language model's output layer; {self.architecture} has none"
                raise ModelError("invalid_option", message)
            fuse_loss(self.model, get_output_embedding(self.model))
        self.spec = spec

    def is_causal_lm(self) -> bool:
        has_lm_head = self.architecture.endswith(("CausalLM", "LMHeadModel", "ConditionalGeneration"))
        return has_lm_head and not self.model.config.is_encoder_decoder

    def enable_checkpointing(self) -> None:
        if not self.supports_checkpointing:
            raise ModelError("invalid_option", f"{self.architecture} does not support --checkpointing")
        if hasattr(self.model, "enable_gradient_checkpointing"):  # The name in diffusers.
            self.model.enable_gradient_checkpointing()
        else:
            enable = getattr(self.model, "activation_checkpointing_enable", None)  # The name in the latest versions.
            (enable or self.model.gradient_checkpointing_enable)({"use_reentrant": False})
            # peft enables this, and so does transformers 5 for every model with token inputs.
            if self.lora_rank and self.model.main_input_name == "input_ids":
                with contextlib.suppress(NotImplementedError):
                    self.model.enable_input_require_grads()

    def make_inputs(self, batch_size: int, device: torch.device | str) -> Batch:
        batch = self.inputs.make_batch(batch_size)
        return {key: value.to(device) if isinstance(value, Tensor) else value for key, value in batch.items()}

    def run_forward(self, model: Any, inputs: Batch) -> tuple[Tensor, Any]:
        """Returns the loss and the outputs of `model`, which is `self.model` or a wrapper of it."""
        device_type = next(iter(inputs.values())).device.type
        dtype = AUTOCAST_DTYPES.get(self.spec.precision)
        with torch.autocast(device_type, dtype, enabled=dtype is not None):
            outputs = model(**inputs)
        loss = outputs.get("loss")
        if loss is None:
            self.assumptions["generic_loss"] = "a mean squared error of the model's output, since it has no loss"
            loss = next(iter(outputs.values())).float().square().mean()
        return loss if loss.dim() == 0 else loss.mean(), outputs
