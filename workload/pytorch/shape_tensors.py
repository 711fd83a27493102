"""Runs PyTorch operators on CPU tensors that have a shape but no memory, and reports each new storage.

A large or random tensor has a null data pointer, and an operator on it only computes output shapes, which are memoized.
Small tensors that derive from the input ids and masks hold real values, so data-dependent Python code runs unchanged.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

aten: Any = torch.ops.aten
CPU = torch.device("cpu")
MAX_EXPERTS_PER_TOKEN = 64
UNANNOTATED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set_"}
# Their results depend on the values of their arguments.
VALUE_READERS = {"_local_scalar_dense", "equal", "is_nonzero", "allclose", "nonzero", "masked_select", "bincount"}
VALUE_READERS |= {"_unique2", "unique_dim", "unique_consecutive", "repeat_interleave"}


class OperatorKind(enum.Enum):
    VIEW = enum.auto()
    MUTATION = enum.auto()
    UNINITIALIZED = enum.auto()  # The result is random, or is not initialized.
    VALUE_READER = enum.auto()
    OTHER = enum.auto()


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    storage_bytes: int


class Observer(Protocol):
    def begin_operator(self) -> None: ...
    def record_operator(self, name: str, arguments: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None: ...


def create_tensor(layout: Layout) -> Tensor:
    storage = torch._C._construct_storage_from_data_pointer(0, CPU, layout.storage_bytes)
    return torch.empty(0, dtype=layout.dtype).set_(storage, 0, layout.shape, layout.strides)


def get_layout(tensor: Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.untyped_storage().nbytes())


def has_values(tensor: Tensor) -> bool:
    return bool(tensor.data_ptr() != tensor.storage_offset() * tensor.element_size() or tensor.numel() == 0)


def discard_values(tensor: Tensor) -> None:
    if has_values(tensor):
        with _disable_current_modes():
            tensor.data = create_tensor(get_layout(tensor))


@functools.cache
def classify_operator(operator: Any) -> tuple[OperatorKind, str]:
    name = operator._schema.name.rpartition("::")[2]
    if operator.is_view or name in UNANNOTATED_VIEWS or (torch.Tag.inplace_view in operator.tags and name != "resize_"):
        return OperatorKind.OTHER if name == "lift_fresh" else OperatorKind.VIEW, name
    if operator._schema.is_mutable:
        return OperatorKind.MUTATION, name
    if torch.Tag.nondeterministic_seeded in operator.tags or "empty" in name:
        return OperatorKind.UNINITIALIZED, name
    return OperatorKind.VALUE_READER if name in VALUE_READERS else OperatorKind.OTHER, name


def describe_arguments(arguments: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """Returns a key that determines an operator's output layouts. Appends the tensors in `arguments` to `tensors`."""
    key: list[Any] = []
    for value in arguments:
        if isinstance(value, Tensor):
            tensors.append(value)
            key.append((value.shape, value.stride(), value.dtype))
        elif isinstance(value, (list, tuple)):
            key.append(describe_arguments(value, tensors))
        else:
            key.append((type(value), value))
    return tuple(key)


def infer_grouped_gemm(left: Tensor, right: Tensor, offsets: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    """The meta kernel accepts only bf16, but CUDA has a fallback for the other types."""
    groups = [len(offsets)] if left.dim() == right.dim() == 2 and offsets is not None else []
    if left.dim() == right.dim() == 3:
        groups = [len(left)]
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


def infer_ctc_loss(log_probabilities: Tensor, label_count: int) -> tuple[Tensor, Tensor]:
    frame_count, batch_size, _ = log_probabilities.shape
    new_empty = log_probabilities.new_empty
    return new_empty(batch_size), new_empty(batch_size, frame_count, 2 * label_count + 1)


SHAPE_RULES: dict[str, Any] = {
    "_grouped_mm": infer_grouped_gemm,
    "_ctc_loss": lambda scores, labels, *_: infer_ctc_loss(scores, labels.numel() // scores.shape[1]),
    "_ctc_loss_backward": lambda _, scores, *__: scores.new_empty(scores.shape),
    "_weight_norm_interface_backward": lambda _, direction, scale, *__: (direction.clone(), scale.clone()),
    "histc": lambda values, bins=100, *_, **__: values.new_empty(bins),
}


def infer_layouts(operator: Any, name: str, arguments: Any, keywords: dict[str, Any]) -> tuple[bool, list[Any]]:
    """Runs `operator` on meta tensors. Returns whether its result is one tensor, and the layout of each output."""

    def move_to_meta(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    arguments, keywords = tree_map_only(Tensor, move_to_meta, (arguments, keywords))
    if any(argument.name == "device" and argument.kwarg_only for argument in operator._schema.arguments):
        keywords |= {"device": "meta", "pin_memory": None}
    result = SHAPE_RULES.get(name, operator)(*arguments, **keywords)
    is_single = not isinstance(result, (list, tuple))
    return is_single, [get_layout(x) if isinstance(x, Tensor) else x for x in ([result] if is_single else result)]


class ShapeMode(TorchDispatchMode):  # type: ignore[misc, unused-ignore]
    """Tensors with at most `value_limit` elements hold values, if all of their inputs do."""

    layouts: dict[Any, tuple[bool, list[Any], int]] = {}

    def __init__(self, value_limit: int) -> None:
        super().__init__()
        self.value_limit = value_limit
        self.batch_size = 1
        self.routes_tokens = False  # Grouped GEMMs have the same shapes for every routing, so they need none.
        self.observer: Observer | None = None
        self.has_guessed_values = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise PyTorch wraps each call in torch.compiler.disable, which is slow.

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        kind, name = classify_operator(operator)
        if self.observer:
            self.observer.begin_operator()
        if kind is OperatorKind.VIEW:
            return operator(*arguments, **keywords)
        inputs: list[Tensor] = []
        key = operator, describe_arguments(arguments, inputs), describe_arguments(keywords.items(), inputs)
        is_computable = all(map(has_values, inputs))
        if kind is OperatorKind.MUTATION:
            result = operator(*arguments, **keywords) if is_computable else self.skip_mutation(arguments, keywords)
        elif name == "lift_fresh":
            result = arguments[0]
        elif kind is OperatorKind.VALUE_READER:
            result = self.read_values(operator, name, arguments, keywords, is_computable)
        elif name == "index" and any(tensor.dtype == torch.bool for tensor in inputs[1:]):
            result = self.index_with_masks(*arguments)
        else:
            result = self.run_operator(key, kind, name, arguments, keywords, is_computable)
        if self.observer:
            outputs = [result] if isinstance(result, Tensor) else tree_leaves(result)
            self.observer.record_operator(name, arguments, inputs, [x for x in outputs if isinstance(x, Tensor)])
        return result

    @staticmethod
    def skip_mutation(arguments: Any, keywords: dict[str, Any]) -> Any:
        return keywords.get("out", arguments[0]) if isinstance(arguments[0], Tensor) else None

    def run_operator(
        self, key: Any, kind: OperatorKind, name: str, arguments: Any, keywords: dict[str, Any], is_computable: bool
    ) -> Any:
        operator, key = key[0], (key, torch.get_default_dtype())
        if (entry := self.layouts.get(key)) is None:
            is_single, layouts = infer_layouts(operator, name, arguments, keywords)
            element_count = sum(math.prod(layout.shape) for layout in layouts if isinstance(layout, Layout))
            entry = self.layouts[key] = is_single, layouts, element_count
        is_single, layouts, element_count = entry
        if is_computable and element_count <= self.value_limit:
            if kind is OperatorKind.OTHER:
                return operator(*arguments, **keywords)
            if is_single and not layouts[0].dtype.is_floating_point:
                result = operator(*arguments, **keywords)
                return result.zero_() if "empty" in name else result
        results = [create_tensor(layout) if isinstance(layout, Layout) else layout for layout in layouts]
        if name == "topk" and self.routes_tokens:
            results[1] = self.route_evenly(results[1], arguments[0])
        elif name in ("all", "_is_all_true") and element_count == 1:
            self.has_guessed_values = True
            return torch.ones_like(results[0])  # Assertions hold.
        return results[0] if is_single else results

    def route_evenly(self, indices: Tensor, scores: Tensor) -> Tensor:
        """Returns top-k `indices` that assign each sample's tokens to the experts in round-robin order."""
        count = indices.numel()
        is_routing = indices.dim() > 1 and indices.shape[:-1] == scores.shape[:-1] and count % self.batch_size == 0
        if not is_routing or indices.shape[-1] > MAX_EXPERTS_PER_TOKEN or count > self.value_limit:
            return indices
        return (torch.arange(count // self.batch_size) % scores.shape[-1]).repeat(self.batch_size).view(indices.shape)

    def guess_values(self, tensor: Tensor) -> Tensor:
        """Returns `tensor`, or ones if it has no values: a mask that selects everything needs the most memory."""
        if has_values(tensor):
            return tensor
        self.has_guessed_values = True
        return torch.ones((), dtype=tensor.dtype).expand(tensor.shape)

    def read_values(self, operator: Any, name: str, arguments: Any, keywords: Any, is_computable: bool) -> Any:
        if is_computable:
            return operator(*arguments, **keywords)
        if name == "_local_scalar_dense" and arguments[0].dtype == torch.bool:
            return False  # No value is infinite, and no layer is dropped at random.
        if name == "masked_select":
            return self.index_with_masks(arguments[0], [arguments[1].expand(arguments[0].shape)])
        if name == "nonzero":
            self.has_guessed_values = True
            return self.list_all_indices(arguments[0])
        return operator(*tree_map_only(Tensor, self.guess_values, arguments), **keywords)

    def list_all_indices(self, mask: Tensor) -> Tensor:
        if mask.numel() <= self.value_limit:
            return self.guess_values(mask).nonzero()
        return create_tensor(get_layout(torch.empty(mask.numel(), mask.dim(), dtype=torch.long, device="meta")))

    def index_with_masks(self, source: Tensor, indices: list[Tensor | None]) -> Any:
        if all(tensor is None or has_values(tensor) for tensor in (source, *indices)):
            return aten.index.Tensor(source, indices)
        integer_indices: list[Tensor | None] = []
        for index in indices:
            if index is None or index.dtype != torch.bool:
                integer_indices.append(index)
                continue
            mask = self.guess_values(index)
            stored = mask[tuple(slice(1 if stride == 0 else None) for stride in mask.stride())]
            count = int(stored.count_nonzero()) * mask.numel() // max(stored.numel(), 1)
            integer_indices += [torch.empty(count, dtype=torch.long, device="meta")] * mask.dim()
        return create_tensor(infer_layouts(aten.index.Tensor, "index", (source, integer_indices), {})[1][0])

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Enters the mode, and patches the one method that reads a tensor's memory without an operator."""
        convert_to_list = Tensor.tolist

        def convert_guessed_values(tensor: Tensor) -> Any:
            with _disable_current_modes():
                return convert_to_list(self.guess_values(tensor))

        with self, mock.patch.object(Tensor, "tolist", convert_guessed_values):
            yield
