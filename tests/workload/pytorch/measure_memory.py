"""Peak tensor memory of one steady-state PyTorch training step, computed without a GPU.

    python measure_memory.py ../pytorch_memory.tsv > new.tsv

Prints the table with `parameters` and `peak_bytes` filled in, from the configs in configs/ beside it. The step is the
second of one process, on fake CPU tensors with the tracer's emulation of CUDA. `padding` is `on` for a batch with a
padding mask, and `use_cache` is `config` or `off`. A `variant` is `accumulation`, `kept-outputs`, `zero1=RANKS`,
`fsdp=RANKS` or `lora=RANK:TARGETS:DROPOUT`, where TARGETS is `all-linear` or a list of module names.
Recorded with PyTorch 2.13.0, transformers 5.17.0 and peft 0.22.0; the last four rows with transformers 5.27.1.
"""

import csv
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import peft
import torch
import transformers
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import initialization, masking_utils

sys.path.insert(0, str(Path(__file__).resolve().parents[3] / "workload/pytorch"))
from cuda_emulation import emulate_cuda

Row = dict[str, str]
COLUMNS = (
    "config precision optimizer attention checkpointing seq_len batch variant padding use_cache parameters peak_bytes"
).split()
BLOCK_BYTES = 512  # The CUDA caching allocator rounds every request up to a multiple of this.
OPTIMIZERS: dict[str, Callable[[Any], torch.optim.Optimizer]] = {
    "adamw": lambda params: torch.optim.AdamW(params, foreach=True),
    "adamw-fused": lambda params: torch.optim.AdamW(params, fused=True),
    "sgd": lambda params: torch.optim.SGD(params, momentum=0.9, foreach=True),
}


class MemoryTracker(TorchDispatchMode):
    """Counts each storage from the operator that returns it until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.live_bytes = 0
        self.peak_bytes = 0

    def track_tensor(self, tensor: Tensor) -> None:
        storage = getattr(tensor, "_local_tensor", tensor).untyped_storage()
        if id(storage) not in self.sizes:
            self.record_storage(storage)

    def record_storage(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self.sizes:
            weakref.finalize(storage, self.release_storage, id(storage))
        size = -(-storage.nbytes() // BLOCK_BYTES) * BLOCK_BYTES
        self.live_bytes += size - self.sizes.get(id(storage), 0)
        self.sizes[id(storage)] = size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def patch_resize(self) -> Any:
        """FSDP frees and restores a weight by resizing its storage, which is not an operator."""
        resize = torch.UntypedStorage.resize_

        def resize_and_record(storage: torch.UntypedStorage, size: int) -> None:
            resize(storage, size)
            self.record_storage(storage)

        return mock.patch.object(torch.UntypedStorage, "resize_", resize_and_record)

    def release_storage(self, key: int) -> None:
        self.live_bytes -= self.sizes.pop(key)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = op(*args, **(kwargs or {}))
        except DataDependentOutputException:
            # Fake tensors hold no values. The ones read are LayerDrop's random draw and step counters.
            return False if args[0].dtype == torch.bool else 1
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor):
                self.track_tensor(leaf)
        return result


def fix_mask_decisions(decoder_has_padding: bool) -> Any:
    """Replaces the functions of transformers that read a mask's values, which a fake tensor does not have."""
    return mock.patch.multiple(
        masking_utils,
        is_tracing=lambda _: False,
        fast_all=lambda _: not decoder_has_padding,
        find_packed_sequence_indices=lambda _: None,
    )


def build_model_and_inputs(row: Row, config_directory: Path) -> tuple[torch.nn.Module, dict[str, Tensor]]:
    """Returns the row's model and one batch for it."""
    attention = None if row["attention"] == "-" else row["attention"]
    config = transformers.AutoConfig.from_pretrained(config_directory / row["config"])
    if row["use_cache"] == "off":
        config.use_cache = False
    dtype = torch.bfloat16 if row["precision"] == "bf16" else torch.float32
    with initialization.no_init_weights():
        model = getattr(transformers, config.architectures[0])._from_config(
            config, dtype=dtype, attn_implementation=attention
        )
    model.tie_weights()
    if row["checkpointing"] == "on":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    batch = int(row["batch"])
    if row["seq_len"] == "-":
        image_size = getattr(config, "image_size", 224)
        inputs = {"pixel_values": torch.zeros(batch, config.num_channels, image_size, image_size, dtype=dtype)}
        labels = torch.zeros(batch, dtype=torch.long)
    else:
        inputs = {"input_ids": torch.full((batch, int(row["seq_len"])), 5)}
        labels = inputs["input_ids"].clone()
        if row["padding"] == "on":
            inputs["attention_mask"] = torch.ones_like(labels)  # A fake tensor's all() is False.
    if config.architectures[0].endswith("SequenceClassification"):
        labels = torch.zeros(batch, dtype=torch.long if config.num_labels > 1 else dtype)
    if config.architectures[0].endswith("QuestionAnswering"):
        inputs |= dict.fromkeys(("start_positions", "end_positions"), torch.zeros(batch, dtype=torch.long))
        return model.train(), inputs
    return model.train(), {**inputs, "labels": labels}


def apply_variant(model: torch.nn.Module, row: Row) -> torch.optim.Optimizer:
    """Adds the row's adapters or sharding to the model, and returns its optimizer."""
    kind, _, argument = row["variant"].partition("=")
    if kind == "lora":
        rank, names, dropout = argument.split(":")
        targets = names if names == "all-linear" else names.split(",")
        lora_config = peft.LoraConfig(r=int(rank), target_modules=targets, lora_dropout=float(dropout))
        with mock.patch.object(torch.nn.Module, "to", lambda module, *_, **__: module):  # Fake weights cannot be moved.
            peft.inject_adapter_in_model(lora_config, model)
    if kind in ("zero1", "fsdp"):
        torch.distributed.init_process_group("fake", rank=0, world_size=int(argument), store=FakeStore())
    if kind == "zero1":
        return ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, foreach=True).optim
    if kind == "fsdp":
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (int(argument),))
        policy = MixedPrecisionPolicy(*((torch.bfloat16, torch.float32) if row["precision"] == "bf16-mixed" else ()))
        for block in [m for m in model.modules() if type(m).__name__ in model._no_split_modules]:
            fully_shard(block, mesh=mesh, mp_policy=policy)
        fully_shard(model, mesh=mesh, mp_policy=policy)
    return OPTIMIZERS[row["optimizer"]]([p for p in model.parameters() if p.requires_grad])


def run_training_steps(
    model: torch.nn.Module,
    inputs: dict[str, Tensor],
    optimizer: torch.optim.Optimizer,
    row: Row,
    tracker: MemoryTracker,
) -> None:
    for _ in range(2):
        tracker.peak_bytes = tracker.live_bytes
        for _ in range(2 if row["variant"] == "accumulation" else 1):
            with torch.autocast("cpu", torch.bfloat16, enabled=row["precision"] == "bf16-mixed"):
                outputs = model(**inputs)
            loss = outputs.loss
            if row["variant"] != "kept-outputs":
                del outputs
            loss.backward()
        optimizer.step()
        model.zero_grad(set_to_none=True)


def measure_row(row: Row, config_directory: Path) -> tuple[int, int]:
    """Returns the parameter count, without adapters, and the peak live bytes of the second step."""
    # An encoder-decoder model gets a mask for its source only, as from DataCollatorForSeq2Seq.
    is_encoder_decoder = transformers.AutoConfig.from_pretrained(config_directory / row["config"]).is_encoder_decoder
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        emulate_cuda(uses_flash_attention=False),
        fix_mask_decisions(row["padding"] == "on" and not is_encoder_decoder),
    ):
        model, inputs = build_model_and_inputs(row, config_directory)
        parameter_count = sum(p.numel() for p in model.parameters())
        optimizer = apply_variant(model, row)
        with MemoryTracker() as tracker, tracker.patch_resize():
            for tensor in (*model.parameters(), *model.buffers(), *inputs.values()):
                tracker.track_tensor(tensor)
            run_training_steps(model, inputs, optimizer, row, tracker)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    return parameter_count, tracker.peak_bytes


def main(table_path: Path) -> None:
    print(*COLUMNS, sep="\t")
    for row in csv.DictReader(table_path.read_text().splitlines(), delimiter="\t"):
        result = measure_row(row, table_path.parent / "configs")
        print(*(row[column] for column in COLUMNS[:-2]), *result, sep="\t", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
