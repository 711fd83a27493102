"""Traces one forward and backward pass of a model at several batch sizes, without weights and without a GPU."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy
import torch
import transformers
from block_repetition import IrregularBlocks, Run, describe_blocks, find_runs, mark_loops, validate_epilogues
from cuda_emulation import emulate_cuda, estimate_workspace_bytes
from job_spec import JobSpec, ModelError, describe_exception
from model_builder import FLASH_ATTENTION, iterate_configs
from pass_recorder import PassRecorder, RecordedPass, find_tensors
from quantized_layers import list_quantizable_layers, quantize_layers
from sample_loops import merge_sample_loops
from shape_tensors import ShapeMode, discard_values
from torch import Tensor
from training_job import AUTOCAST_DTYPES, Job

try:
    from transformers.modeling_utils import no_init_weights
except ImportError:  # Since transformers 5.
    from transformers.initialization import no_init_weights

# The element counts up to which tensors hold values. The second is used only if the model reads a larger tensor.
VALUE_LIMITS = (1 << 17, 1 << 25)
DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
RECURRENT_LAYER_NAMES = ("Mamba", "DeltaNet", "DeltaAttention")


def mask_first_frames(shape: tuple[int, int], mask_prob: float, *_: Any, **__: Any) -> Any:
    """Replaces SpecAugment's random spans, whose total length is not proportional to the batch size."""
    return numpy.tile(numpy.arange(shape[1]) < mask_prob * shape[1], (shape[0], 1))


@contextlib.contextmanager
def fix_operator_sequence(model: Any) -> Iterator[None]:
    """Patches the functions of transformers whose allocations are not an affine function of the batch size."""
    with contextlib.ExitStack() as stack:
        if hasattr(module := sys.modules.get(type(model).__module__), "_compute_mask_indices"):
            stack.enter_context(mock.patch.object(module, "_compute_mask_indices", mask_first_frames))
        # The experts' weighted sum is computed in chunks of a fixed size. One chunk is an upper bound.
        if function := getattr(sys.modules.get("transformers.integrations.moe"), "_weighted_sum", None):
            stack.callback(setattr, function, "__defaults__", function.__defaults__)
            function.__defaults__ = (sys.maxsize,)
        yield


class ModelTracer:
    """Must be created and used while `mode` is active."""

    def __init__(self, spec: JobSpec, mode: ShapeMode, emulates_cuda: bool) -> None:
        self.mode = mode
        self.estimate_workspace = estimate_workspace_bytes if emulates_cuda else lambda *_: 0
        with no_init_weights():
            self.job = job = Job(spec)
        # Most vision-language models loop over their images. Discovering that would take two more passes.
        self.records_sites = job.seq_len is not None and job.image_size is not None
        self.modules = list(job.model.modules())
        self.parameters = list(job.model.parameters())
        for parameter in self.parameters:
            discard_values(parameter)
        self.buffers = self.list_buffers()
        self.quantizable_layers = list_quantizable_layers(job.model)
        indices = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        self.block_parameters = [[indices[id(parameter)] for parameter in block.parameters()] for block in job.blocks]
        self.block_kinds = describe_blocks(job)
        self.irregular_blocks: set[int] = set()
        mode.has_guessed_values = False

    def can_add_options(self, spec: JobSpec) -> bool:
        """Returns whether `add_options` turns the current spec into `spec`."""
        current = self.job.spec
        return spec == dataclasses.replace(
            current,
            checkpointing=current.checkpointing or spec.checkpointing,
            fused_loss=current.fused_loss or spec.fused_loss,
            quantize=spec.quantize or current.quantize,
        )

    def add_options(self, spec: JobSpec) -> None:
        self.job.add_options(spec)
        if spec.quantize:
            compute_dtype = AUTOCAST_DTYPES.get(spec.precision, self.job.weight_dtype)
            quantize_layers(self.quantizable_layers, spec.quantize, compute_dtype)

    def list_buffers(self) -> list[Tensor]:
        """Returns the registered buffers, and the tensors that modules keep in plain attributes."""
        members = (itertools.chain(module._buffers.values(), vars(module).values()) for module in self.modules)
        return [value for value in itertools.chain.from_iterable(members) if type(value) is Tensor]

    def record_pass(self, batch_size: int, skipped_blocks: set[int]) -> RecordedPass:
        mode, value_limit = self.mode, self.mode.value_limit
        mode.batch_size, mode.value_limit = batch_size, max(VALUE_LIMITS)
        try:
            inputs = self.job.make_inputs(batch_size, "cpu")
            integer_sizes = [tensor.numel() for tensor in find_tensors(inputs) if not tensor.is_floating_point()]
            mode.value_limit = max(value_limit, 4 * max(integer_sizes, default=0))
            recorder = PassRecorder(self.job, batch_size, skipped_blocks, self.records_sites, self.estimate_workspace)
            mode.observer = recorder
            return recorder.record_pass(inputs, self.parameters, self.buffers)
        finally:
            mode.observer, mode.value_limit = None, value_limit

    def needs_more_values(self) -> bool:
        return self.mode.has_guessed_values and not self.mode.routes_tokens

    def record_runs(self, batch_sizes: list[int], runs: list[Run]) -> list[RecordedPass] | None:
        """Returns the passes with a loop for each run, or None if they must be recorded again."""
        skipped_blocks = {block for run in runs for block in run.get_skipped_blocks()}
        passes: dict[int, RecordedPass] = {}
        # The largest batch goes first, because it is the first to exceed the limit on values.
        for size in sorted(batch_sizes, reverse=True):
            passes[size] = self.record_pass(size, skipped_blocks)
            if self.needs_more_values():
                return None
            validate_epilogues(passes[size], runs)
            # The model loops over the samples, or the first pass has filled a cache.
            if not self.records_sites and passes[size].events != passes[max(passes)].events:
                self.records_sites = True
                return None
        aligned = [passes[size] for size in batch_sizes]
        if self.records_sites:
            aligned = merge_sample_loops(aligned)
        for recorded in aligned:
            mark_loops(recorded, runs)
        return aligned

    def record_passes(self, batch_sizes: list[int]) -> list[RecordedPass]:
        """Starts with the cheapest settings, and tries again with more values or more blocks where those fail."""
        first_parameters = [min(indices, default=0) for indices in self.block_parameters]
        while True:
            runs = find_runs(self.block_kinds, first_parameters, self.irregular_blocks)
            try:
                if passes := self.record_runs(batch_sizes, runs):
                    return passes
            except IrregularBlocks as error:
                self.irregular_blocks.update(error.blocks)
            except ModelError:
                raise
            except Exception:
                if not self.needs_more_values():
                    if not runs:
                        raise
                    self.irregular_blocks.update(range(len(self.block_kinds)))  # A block can depend on a skipped one.
            if self.needs_more_values():
                self.mode.value_limit, self.mode.has_guessed_values = max(VALUE_LIMITS), False
                self.mode.routes_tokens = True

    def describe_parameters(self) -> list[dict[str, Any]]:
        blocks: dict[int, int | None] = {}
        for block, indices in enumerate(self.block_parameters):
            blocks |= {index: None if index in blocks else block for index in indices}
        quantizable = {id(layer.weight) for layer in self.quantizable_layers}
        embeddings = {id(module.weight) for module in self.modules if isinstance(module, torch.nn.Embedding)}
        return [
            {
                "elements": parameter.numel(),
                "rows": parameter.shape[0] if parameter.dim() else 1,
                "dtype": DTYPE_NAMES.get(parameter.dtype, "other"),
                "element_bytes": parameter.element_size(),
                "trainable": parameter.requires_grad,
                "block": blocks.get(index),
                "quantizable": id(parameter) in quantizable,
                "embedding": id(parameter) in embeddings,
                "adapter": self.job.lora_rank > 0 and ("lora_" in name or "modules_to_save" in name),
            }
            for index, (name, parameter) in enumerate(self.job.model.named_parameters())
        ]

    def list_assumptions(self, class_names: set[str]) -> dict[str, str]:
        assumptions = dict(self.job.assumptions)
        if any(word in name for name in class_names for word in ("Expert", "Router", "SparseMoe", "MoE")):
            assumptions["balanced_routing"] = "tokens are routed evenly, and each GPU computes all experts"
        if any(word in name for name in class_names for word in RECURRENT_LAYER_NAMES):
            assumptions["reference_kernels"] = "PyTorch's code for the recurrent layers; fused kernels need less memory"
        if self.mode.has_guessed_values:
            assumptions["data_dependent"] = "that selections which depend on the data select every element"
        return assumptions

    def describe_model(self) -> dict[str, Any]:
        job, class_names = self.job, {type(module).__name__ for module in self.modules}
        text_config = getattr(job.inputs, "text_config", job.model.config)
        attention = getattr(text_config, "_attn_implementation", "sdpa")
        configs = iterate_configs(text_config)
        return {
            "versions": {"torch": str(torch.__version__), "transformers": transformers.__version__},
            "architecture": job.architecture,
            "is_head_assumed": job.is_head_assumed,
            "seq_len": job.seq_len,
            "image_size": job.image_size,
            "input_description": job.inputs.description,
            "has_padding_mask": job.inputs.has_padding_mask,
            "use_cache": job.is_causal_lm() and any(getattr(config, "use_cache", False) for config in configs),
            "has_attention": any("Attention" in name for name in class_names),
            "attention": {FLASH_ATTENTION: "flash", "sdpa": "sdpa"}.get(attention, "eager"),
            "supports_checkpointing": job.supports_checkpointing,
            "supports_fused_loss": job.supports_fused_loss,
            "supports_smaller_images": job.inputs.has_variable_image_size,
            "lora_rank": job.lora_rank,
            "lora_targets": job.lora_targets,
            "assumptions": [{"id": key, "text": text} for key, text in self.list_assumptions(class_names).items()],
            "block_count": len(job.blocks),
            "parameters": self.describe_parameters(),
        }


# Successive requests often add one option, and building a model can take longer than tracing it.
previous_tracers: dict[tuple[bool, bool], ModelTracer] = {}


def describe_pass(recorded: RecordedPass) -> dict[str, Any]:
    keys = "batch_size", "persistent", "logits", "outputs", "scratch", "events"
    return {"bytes": recorded.sizes, **{key: getattr(recorded, key) for key in keys}}


def trace_model(
    spec: JobSpec, batch_sizes: list[int], emulates_cuda: bool = True, skips_blocks: bool = True
) -> dict[str, Any]:
    """Returns the response to a request. The last two parameters let tests compare with real and with full passes."""
    if spec.quantize and not spec.uses_lora:
        raise ModelError("invalid_option", "--quantize requires LoRA, because quantized weights are frozen")
    tracer = previous_tracers.pop((emulates_cuda, skips_blocks), None)
    if tracer and not tracer.can_add_options(spec):
        tracer = None
    mode = tracer.mode if tracer else ShapeMode(min(VALUE_LIMITS))
    with emulate_cuda(spec.attention == "flash") if emulates_cuda else contextlib.nullcontext(), mode.activate():
        tracer = tracer or ModelTracer(spec, mode, emulates_cuda)
        tracer.add_options(spec)
        if not skips_blocks:
            tracer.irregular_blocks.update(range(len(tracer.job.blocks)))
        with fix_operator_sequence(tracer.job.model):
            passes = tracer.record_passes(batch_sizes)
    previous_tracers[emulates_cuda, skips_blocks] = tracer
    return {**tracer.describe_model(), "passes": list(map(describe_pass, passes))}


def trace_or_diagnose(spec: JobSpec, batch_sizes: list[int]) -> dict[str, Any]:
    """Several models fail in training if they keep a key-value cache. The error then names the option."""
    try:
        return trace_model(spec, batch_sizes)
    except (ImportError, ModelError):
        raise
    except Exception as error:
        if spec.disables_kv_cache:
            raise
        try:
            trace_model(dataclasses.replace(spec, disables_kv_cache=True), batch_sizes)
        except Exception:
            raise error from None
        message = f"the model trains only with use_cache=False; pass --no-kv-cache ({describe_exception(error)})"
        raise ModelError("invalid_option", message) from error
