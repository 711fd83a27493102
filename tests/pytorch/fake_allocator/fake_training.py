"""The allocations of a transformer's training loop: fake_training.py BATCH [JSON with the fields of Job]"""

import contextlib
import json
import os
import signal
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.cuda.memory import Allocator, FakeDriver, MiB, OutOfMemoryError


@dataclass
class Job:
    token_count: int = 128
    token_counts: dict = field(default_factory=dict)  # Replaces token_count for a batch size, given as a string.
    width: int = 512  # With 128 tokens, a batch of 4 has activations of the same size as the weights.
    layer_count: int = 4
    step_count: int = 3
    padding_bytes: int = 0  # Added to each activation, which makes its size affine rather than proportional.
    pair_bytes: int = 0  # For each pair of samples, as in a contrastive loss.
    gather_bytes: int = 0  # For each layer, on a second stream.
    min_workspace_batch: int = 0  # From this batch size, each layer allocates a workspace that smaller ones lack.
    # The remaining fields apply only to the command.
    external_bytes: int = 0  # Outside the allocator, as NCCL's buffers are.
    late_bytes: int = 0  # Outside the allocator, above a batch size of 4.
    max_chunk: int = 0  # A larger batch is processed in chunks of this size.
    rank_token_count: int = 0  # Added to token_count for each rank.
    barrier_directory: str = ""  # Where the ranks wait for each other after training.
    exit_mode: str = "wait"  # After the last step: wait, exit or exit_immediately.
    ignores_out_of_memory: bool = False
    retries_workspace: bool = False  # Above a batch size of 4, a workspace does not fit and is omitted, as in cuDNN.


def load_model(allocator, job):
    sizes = [4 * job.width * job.width * factor for _ in range(job.layer_count) for factor in (1, 4, 4)]
    for size in sizes:
        allocator.allocate_block(size)
    return sizes


def train_model(allocator, job, weight_sizes, batch):
    """Yields after each step."""
    allocate, free = allocator.allocate_block, allocator.free_blocks
    row_bytes = 4 * job.width * batch * job.token_counts.get(str(batch), job.token_count)
    optimizer_state, logits = [], []
    for _ in range(job.step_count):
        saved = []
        for _ in range(job.layer_count):
            gathered = [allocate(job.gather_bytes, stream=0x5500_0000_1000)] if job.gather_bytes else []
            if batch == 1:
                saved.append([allocate(row_bytes + job.padding_bytes)])
            else:
                transposed = allocate(row_bytes + job.padding_bytes)
                saved.append([allocate(row_bytes + job.padding_bytes)])
                free(transposed)
            if 0 < job.min_workspace_batch <= batch:
                free(allocate(1000), allocate(52))
            saved[-1] += [allocate(factor * row_bytes + job.padding_bytes) for factor in (3, 4)]
            free(*gathered)
        previous_logits, logits = logits, [allocate(7 * row_bytes + job.padding_bytes)]
        free(*previous_logits)
        if job.pair_bytes:
            free(allocate(job.pair_bytes * batch * batch))
        gradients, output_gradient = [], allocate(7 * row_bytes + job.padding_bytes)
        for layer_index in reversed(range(job.layer_count)):
            input_gradient = allocate(row_bytes + job.padding_bytes)
            gradients += map(allocate, weight_sizes[3 * layer_index : 3 * layer_index + 3])
            free(output_gradient, *saved.pop())
            output_gradient = input_gradient
        free(output_gradient)
        optimizer_state = optimizer_state or [allocate(size) for size in weight_sizes for _ in range(2)]
        free(*[allocate(size) for size in weight_sizes])
        free(*gradients)
        yield


def can_train(job, batch, capacity):
    allocator = Allocator(FakeDriver(capacity))
    try:
        list(train_model(allocator, job, load_model(allocator, job), batch))
    except OutOfMemoryError:
        return False
    return True


def find_true_limit(job, capacity):
    """Returns the largest batch size that trains. Fragmentation can make a smaller one fail."""
    batch = 1
    while can_train(job, 2 * batch, capacity):
        batch *= 2
    for stride in (batch >> shift for shift in range(1, batch.bit_length())):
        batch += stride * can_train(job, batch + stride, capacity)
    return max(size for size in range(batch, batch + 4) if size == batch or can_train(job, size, capacity))


def wait_for_ranks(directory):
    (directory / f"rank-{os.environ['RANK']}").touch()
    while len(list(directory.glob("rank-*"))) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.01)


def main():
    batch, job = int(sys.argv[1]), Job(**json.loads(sys.argv[2] if sys.argv[2:] else "{}"))
    job.token_count += job.rank_token_count * int(os.environ.get("RANK", 0))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    torch.cuda.init()
    allocator = torch.cuda.memory.allocator
    allocator.driver.allocate_memory(2 * MiB + job.external_bytes + job.late_bytes * (batch > 4))
    if job.retries_workspace and batch > 4:
        with contextlib.suppress(OutOfMemoryError):
            allocator.allocate_block(1 << 39)
    try:
        for _ in train_model(allocator, job, load_model(allocator, job), min(batch, job.max_chunk or batch)):
            pass
    except OutOfMemoryError:
        if not job.ignores_out_of_memory:
            raise
    if job.barrier_directory:
        wait_for_ranks(Path(job.barrier_directory))
    print("trained", flush=True)
    time.sleep(60 if job.exit_mode == "wait" else 0.1)
    if job.exit_mode == "exit_immediately":
        os._exit(0)


if __name__ == "__main__":
    main()
