"""Trains a model from random weights on one rank, with the job's data parallelism and optimizer."""

from __future__ import annotations

import time
from typing import Any

import torch
import torch.distributed as dist
import transformers
from job_spec import JobSpec, ModelError, parse_job_spec
from training_job import AUTOCAST_DTYPES, Job
from training_memory import CpuMemory, CudaMemory
from worker_channel import WorkerChannel

# The first step allocates the optimizer state, so the second reaches the peak. Later steps show its fragmentation.
WARM_UP_STEP_COUNT = 2
TIMED_STEP_COUNT = 4  # Fragmentation can first cause an OOM in the fifth step.
LEARNING_RATE = 1e-5


class RelayedStore(dist.Store):  # type: ignore[misc]
    """The part of the Store interface that NCCL and Gloo use, on gpucheck's own connections between the ranks."""

    # PyTorch's C++ threads call a store until the process exits, but do not keep its Python object alive.
    instances: list[RelayedStore] = []

    def __init__(self, channel: WorkerChannel) -> None:
        super().__init__()
        self.channel = channel
        self.instances.append(self)

    def set(self, key: str, value: bytes | str) -> None:
        self.channel.publish_entry(key, value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        return self.channel.wait_for_entry(key)

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        return all(map(self.channel.has_entry, keys))

    def clone(self) -> RelayedStore:
        return self


def open_device(gpu_index: int | None) -> torch.device:
    if gpu_index is None:
        torch.set_num_threads(1)  # As on gpucheck's CPU device.
        return torch.device("cpu")
    if not torch.cuda.is_available():
        reason = "cannot initialize CUDA" if torch.version.cuda else "was built without CUDA"
        raise ModelError("missing_package", f"PyTorch {torch.__version__} {reason}")
    torch.cuda.set_device(gpu_index)
    return torch.device("cuda", gpu_index)


def wait_for_ranks(device: torch.device) -> None:
    """Also waits for the device's queued work."""
    value = torch.zeros(1, device=device)
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(value)
    value.item()


def join_process_group(channel: WorkerChannel, device: torch.device) -> None:
    backend = "nccl" if device.type == "cuda" else "gloo"
    if not dist.is_backend_available(backend):
        raise ModelError("missing_package", f"PyTorch {torch.__version__} was built without the {backend} backend")
    rank, rank_count = channel.request["rank"], channel.request["rank_count"]
    dist.init_process_group(backend, store=RelayedStore(channel), rank=rank, world_size=rank_count)
    wait_for_ranks(device)  # NCCL connects in the first collective.
    channel.count_collectives = dist.group.WORLD._get_sequence_number_for_group


def build_sharded_job(spec: JobSpec, device: torch.device) -> Job:
    """Applies FSDP2 to each block and to the root. Allocates only this rank's shards, so the model need not fit."""
    try:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    except ImportError:
        raise ModelError("unsupported_version", "FSDP2 requires PyTorch 2.6 or later") from None

    with torch.device("meta"):
        job = Job(spec)
    compute_dtype = AUTOCAST_DTYPES.get(spec.precision)
    policy = MixedPrecisionPolicy(compute_dtype, torch.float32 if compute_dtype else None)
    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, device.type)
    for module in (*job.blocks, job.model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    job.model.to_empty(device=device)
    with torch.no_grad():
        for buffer in job.model.buffers():  # Integers are indices; the others are scales and masks.
            buffer.fill_(buffer.is_floating_point() or buffer.dtype == torch.bool)
        for name, parameter in job.model.named_parameters():
            is_norm_scale = parameter.ndim == 1 and name.endswith("weight")
            parameter.to_local().normal_(mean=float(is_norm_scale), std=0.02)
    return job


def make_optimizer(model: torch.nn.Module, name: str, shards_state: bool, device: torch.device) -> Any:
    options: dict[str, Any] = {"lr": LEARNING_RATE}
    if name == "adamw-8bit":
        if device.type != "cuda":
            raise ModelError("invalid_option", "--optimizer adamw-8bit runs only on a GPU")
        from bitsandbytes.optim import AdamW8bit as optimizer_class
    elif name == "sgd":
        optimizer_class = torch.optim.SGD
        options.update(momentum=0.9, foreach=True)
    else:
        optimizer_class = torch.optim.AdamW
        options["fused" if name == "adamw-fused" else "foreach"] = True
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not shards_state:
        return optimizer_class(parameters, **options)
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(parameters, optimizer_class, **options)


class TrainingLoop:
    def __init__(self, channel: WorkerChannel, device: torch.device) -> None:
        self.channel = channel
        request = channel.request
        spec = parse_job_spec(request["spec"])
        sharding = request["sharding"] if request["rank_count"] > 1 else "none"
        # With different seeds, FSDP ranks could use different experts, and so reduce different sets of gradients.
        transformers.set_seed(0)
        if spec.precision == "tf32":
            torch.set_float32_matmul_precision("high")
        if sharding == "fsdp":
            self.job = build_sharded_job(spec, device)
        else:
            with device:
                self.job = Job(spec)
            self.job.model.to(device)  # The legacy tensor constructors ignore the default device.
        if request["has_images"] and not self.job.image_size:
            raise ModelError("unsupported_model", "the vision encoder rejected the traced image in real training")
        torch.cuda.empty_cache()  # A job that loads its weights has no temporaries of the initialization.
        self.model = self.job.model
        if request["rank_count"] > 1 and sharding != "fsdp":
            # Experts without tokens and unused heads get no gradient.
            self.model = torch.nn.parallel.DistributedDataParallel(self.model, find_unused_parameters=True)
            # That option also clones the outputs, which DDP's defaults and the memory plan do not.
            self.model._ddp_sink_clone = False
        self.optimizer = make_optimizer(self.model, request["optimizer"], sharding == "zero1", device)
        self.inputs = self.job.make_inputs(request["batch_size"], device)
        self.micro_batch_count = 2 if request["accumulates_gradients"] else 1
        self.outputs = None

    def run_step(self) -> None:
        """Has no loss scaler, which could skip the update and with it the allocation of the optimizer state."""
        for _ in range(self.micro_batch_count):
            self.channel.begin_phase("running PyTorch's forward pass")
            # As in most scripts, the previous outputs stay allocated until the forward pass returns.
            loss, self.outputs = self.job.run_forward(self.model, self.inputs)
            if self.channel.request["discards_outputs"]:
                self.outputs = None
            self.channel.begin_phase("running PyTorch's backward pass")
            loss.backward()
        self.channel.begin_phase("running PyTorch's optimizer")
        self.optimizer.step()
        self.optimizer.zero_grad()
        loss.item()  # Waits for the device.


def train_model(channel: WorkerChannel) -> dict[str, Any]:
    """Returns the members of TrainingMeasurement."""
    request = channel.request
    limit = request["memory_limit"]
    transformers.logging.set_verbosity_error()
    channel.begin_phase("opening the device in PyTorch")
    device = open_device(request.get("gpu_index"))
    memory: CudaMemory | CpuMemory
    if device.type == "cuda":
        memory = CudaMemory(limit["total_bytes"], limit.get("other_process_bytes"), request["ranks_per_gpu"])
    else:
        memory = CpuMemory(limit["total_bytes"])
    if request["rank_count"] > 1:
        channel.begin_phase("initializing PyTorch's process group")
        join_process_group(channel, device)
    memory.update_limit()
    wait_for_ranks(device)  # No rank allocates before the others on its GPU have measured their contexts.

    with memory.track_allocations():
        channel.begin_phase("building the model in PyTorch")
        loop = TrainingLoop(channel, device)
        for _ in range(WARM_UP_STEP_COUNT):
            loop.run_step()
            memory.update_limit()
    start = time.perf_counter()
    for _ in range(TIMED_STEP_COUNT):
        loop.run_step()
    sample_count = TIMED_STEP_COUNT * loop.micro_batch_count * request["batch_size"]
    return {
        "pytorch_version": str(torch.__version__),
        "step_count": WARM_UP_STEP_COUNT + TIMED_STEP_COUNT,
        "samples_per_second": sample_count / (time.perf_counter() - start),
        "tokens_per_sample": loop.job.seq_len if "input_ids" in loop.inputs else None,
        **memory.get_measurement(),
    }
