"""Models the temporaries of bitsandbytes' linear layers, which dequantize their weight in both passes."""

from __future__ import annotations

import functools
from typing import Any

import torch
from lora_adapters import get_output_embedding
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


class QuantizedGemm(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """Allocates what MatMul4Bit and MatMul8bitLt do."""

    @staticmethod
    def forward(context: Any, x: Tensor, output_count: int, quantization: str) -> Tensor:
        context.input_count = x.shape[-1]
        output_shape = (*x.shape[:-1], output_count)
        if quantization == "nf4":
            temporaries = [x.new_empty(output_count, x.shape[-1])]
        else:  # The input in fp16 and in int8, and the int32 product.
            temporaries = [x.new_empty(x.shape, dtype=dtype) for dtype in (torch.float16, torch.int8)]
            temporaries.append(x.new_empty(output_shape, dtype=torch.int32))
            # In an attribute, so checkpointing does not free it.
            context.input = x.detach() if context.needs_input_grad[0] else None
        return x.new_empty(output_shape)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ gradient.new_empty(gradient.shape[-1], context.input_count), None, None


def run_quantized_layer(output_count: int, quantization: str, compute_dtype: torch.dtype, x: Tensor) -> Any:
    apply_gemm: Any = QuantizedGemm.apply
    if quantization == "int8":  # Linear8bitLt keeps the type of its input, even under autocast.
        return apply_gemm(x, output_count, quantization)
    return apply_gemm(x.to(compute_dtype), output_count, quantization).to(x.dtype)


def list_quantizable_layers(model: Any) -> list[Any]:
    """Returns the layers that transformers converts: every linear layer but the output embedding and the adapters."""
    output_embedding = get_output_embedding(model)
    excluded = set(output_embedding.modules()) if isinstance(output_embedding, nn.Module) else set()
    return [
        module
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D) and module not in excluded
        if "lora_" not in name and "modules_to_save" not in name
    ]


def quantize_layers(layers: list[Any], quantization: str, compute_dtype: torch.dtype) -> None:
    for layer in layers:
        output_count = layer.weight.shape[1 if isinstance(layer, Conv1D) else 0]
        layer.forward = functools.partial(run_quantized_layer, output_count, quantization, compute_dtype)
