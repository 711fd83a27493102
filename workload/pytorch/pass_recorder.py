"""Records the allocations, frees and block boundaries of one forward and backward pass."""

from __future__ import annotations

import bisect
import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from job_spec import ModelError
from torch import Tensor
from training_job import Job

Event = tuple[Any, ...]
MAX_EVENT_COUNT = 2_000_000
MAX_SCALAR_BYTES = 8
ACCUMULATE_GRAD_SEQUENCE_NUMBER = 2**64 - 1
CALL_SITE_DEPTH = 8


@dataclass
class RecordedPass:
    batch_size: int
    sizes: list[int] = field(default_factory=list)  # In bytes, by allocation id.
    sites: list[Hashable] = field(default_factory=list)  # By id. Identifies a statement in one block.
    events: list[Event] = field(default_factory=list)
    persistent: list[int] = field(default_factory=list)
    logits: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    scratch: list[int] = field(default_factory=list)
    # For each allocation that the forward pass reads outside the blocks, the last block that precedes a read.
    outer_reads: dict[int, int] = field(default_factory=dict)
    # The blocks after which the loop over the blocks allocates memory itself.
    blocks_with_epilogue: set[int] = field(default_factory=set)


def find_tensors(value: Any, depth: int = 5) -> Iterator[Tensor]:
    """Yields the tensors in nested containers and in objects such as key-value caches."""
    if isinstance(value, Tensor):
        yield value
    elif depth > 0 and not isinstance(value, (torch.nn.Module, type)):
        members = value if isinstance(value, (list, tuple, dict)) else getattr(value, "__dict__", ())
        for member in members.values() if isinstance(members, dict) else members:
            yield from find_tensors(member, depth - 1)


def get_call_site() -> int:
    """Returns a hash of the innermost frames of the Python code that has called the current operator."""
    frame: Any = sys._getframe(3)
    site = 0
    for _ in range(CALL_SITE_DEPTH):
        if frame is None or frame.f_code is PassRecorder.record_pass.__code__:
            break
        site, frame = hash((site, id(frame.f_code), frame.f_lineno)), frame.f_back
    return site


class PassRecorder:
    """Runs `job` on `inputs`. Each block in `skipped_blocks` returns the output of its predecessor instead."""

    def __init__(
        self,
        job: Job,
        batch_size: int,
        skipped_blocks: set[int],
        records_sites: bool,
        estimate_workspace_bytes: Callable[..., int],
    ) -> None:
        self.job, self.skipped_blocks, self.estimate_workspace_bytes = job, skipped_blocks, estimate_workspace_bytes
        self.records_sites = records_sites  # It takes a quarter of the time.
        self.result = RecordedPass(batch_size)
        self.events = self.result.events
        self.live: dict[int, tuple[int, Any]] = {}  # The id and a weak reference, by the storage object's address.
        self.last_blocks = {job.blocks.index(stack[-1]) for stack in job.stacks}
        text_config = job.model.config.get_text_config() if hasattr(job.model.config, "get_text_config") else None
        self.vocab_size = getattr(text_config, "vocab_size", None)
        self.is_backward = False
        self.current_block: int | None = None
        self.previous_block: int | None = None  # Set only between two blocks of one stack.
        self.previous_output: Any = None
        self.last_traced_block = -1
        self.site: Hashable = None  # Of the current operator.
        self.node_sites: dict[int, Hashable] = {}  # By autograd sequence number.
        # From each autograd sequence number on, the nodes belong to the corresponding block.
        self.sequence_numbers: list[int] = [0]
        self.sequence_blocks: list[int | None] = [None]

    def add_allocation(self, byte_count: int, site: Hashable) -> int:
        self.result.sites.append(site)
        self.result.sizes.append(byte_count)
        return len(self.result.sizes) - 1

    def track_storage(self, tensor: Tensor, site: Hashable = None) -> int | None:
        """Returns a new allocation id, or None if the storage is empty or already tracked."""
        storage = tensor.untyped_storage()
        address, byte_count = storage._cdata, storage.nbytes()
        if address in self.live or byte_count == 0:
            return None
        allocation = self.add_allocation(byte_count, site)
        self.live[address] = allocation, weakref.ref(storage, functools.partial(self.record_free, address))
        return allocation

    def find_allocation(self, tensor: Tensor) -> int | None:
        entry = self.live.get(tensor.untyped_storage()._cdata)
        return None if entry is None else entry[0]

    def record_free(self, address: int, _: Any) -> None:
        self.events.append(("free", self.live.pop(address)[0]))

    def switch_backward_block(self, block: int | None) -> None:
        if self.current_block is not None:
            self.events.append(("backward_end", self.current_block))
        if block is not None:
            self.events.append(("backward_begin", block))
        self.current_block = block

    def begin_operator(self) -> None:
        node = torch._C._current_autograd_node() if self.is_backward else None
        number = ACCUMULATE_GRAD_SEQUENCE_NUMBER if node is None else node._sequence_nr()
        if number != ACCUMULATE_GRAD_SEQUENCE_NUMBER:
            block = self.sequence_blocks[bisect.bisect_right(self.sequence_numbers, number) - 1]
            if block != self.current_block:
                self.switch_backward_block(block)
        if self.records_sites and self.is_backward:
            self.site = get_call_site(), self.node_sites.get(number)
        elif self.records_sites:
            self.site = get_call_site(), len(self.sequence_numbers)
            self.node_sites.setdefault(torch.autograd._get_sequence_nr() - 1, self.site)

    def record_operator(self, name: str, arguments: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        result, is_outside_blocks = self.result, self.current_block is None
        if is_outside_blocks and not self.is_backward:
            for allocation in map(self.find_allocation, inputs):
                if allocation is not None:
                    result.outer_reads[allocation] = self.last_traced_block
        for index, tensor in enumerate(outputs):
            # An in-place operator returns its input. The scalars between blocks are LayerDrop's, in host memory.
            is_scalar = self.previous_block is not None and tensor.nbytes <= MAX_SCALAR_BYTES
            if is_scalar or (inputs and tensor is inputs[0] and name != "lift_fresh"):
                continue
            if (allocation := self.track_storage(tensor, (self.site, name, index))) is None:
                continue
            self.events.append(("alloc", allocation))
            if self.previous_block is not None:
                result.blocks_with_epilogue.add(self.previous_block)
            if is_outside_blocks and tensor.dim() > 1 and tensor.shape[-1] == self.vocab_size:
                result.logits.append(allocation)
        if workspace_bytes := self.estimate_workspace_bytes(name, arguments, outputs):
            result.scratch.append(self.add_allocation(workspace_bytes, (self.site, name)))
            self.events += [("alloc", result.scratch[-1]), ("free", result.scratch[-1])]
        if len(self.events) > MAX_EVENT_COUNT:
            raise ModelError("too_large", f"one pass has more than {MAX_EVENT_COUNT:,} allocations and frees")

    def switch_forward_block(self, marker: str, block: int, current_block: int | None) -> None:
        self.events.append((marker, block))
        self.current_block = current_block
        self.sequence_numbers.append(torch.autograd._get_sequence_nr())
        self.sequence_blocks.append(current_block)

    def run_block(self, block: int, run_forward: Any, *arguments: Any, **keywords: Any) -> Any:
        if self.is_backward or self.current_block is not None:
            return run_forward(*arguments, **keywords)
        if block in self.skipped_blocks:
            self.previous_block = block
            return self.previous_output
        self.previous_block = self.previous_output = None
        self.switch_forward_block("forward_begin", block, block)
        output = run_forward(*arguments, **keywords)
        self.switch_forward_block("forward_end_block", block, None)
        self.last_traced_block = block
        self.previous_block = None if block in self.last_blocks else block
        self.previous_output = output if block + 1 in self.skipped_blocks else None
        return output

    def record_gradient(self, index: int, parameter: Any) -> None:
        self.events.append(("gradient", index, self.find_allocation(parameter.grad)))

    @contextlib.contextmanager
    def attach_hooks(self, parameters: list[Tensor]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for index, block in enumerate(self.job.blocks):
                stack.callback(setattr, block, "forward", block.forward)
                block.forward = functools.partial(self.run_block, index, block.forward)
            for index, parameter in enumerate(parameters):
                if parameter.requires_grad:
                    hook = functools.partial(self.record_gradient, index)
                    stack.callback(setattr, parameter, "grad", None)
                    stack.callback(parameter.register_post_accumulate_grad_hook(hook).remove)
            stack.callback(self.live.clear)  # Drops the weak references first, so that no gradient's free is recorded.
            yield

    def record_pass(self, inputs: dict[str, Any], parameters: list[Tensor], buffers: list[Tensor]) -> RecordedPass:
        tensors = *find_tensors(inputs), *buffers
        allocations = [self.track_storage(tensor, ("persistent", index)) for index, tensor in enumerate(tensors)]
        self.result.persistent = [allocation for allocation in allocations if allocation is not None]
        with self.attach_hooks(parameters):
            loss, outputs = self.job.run_forward(self.job.model, inputs)
            returned = set(map(self.find_allocation, find_tensors(outputs))) - {None, *self.result.persistent}
            self.result.outputs = sorted(allocation or 0 for allocation in returned)
            del outputs
            self.events.append(("forward_end",))
            self.is_backward, self.previous_block = True, None
            loss.backward()
            self.switch_backward_block(None)
            del loss
        # A model can replace a buffer during the pass.
        persistent = set(self.result.persistent)
        self.events[:] = [event for event in self.events if event[0] != "free" or event[1] not in persistent]
        return self.result
