"""The references that traces are compared with: real CPU passes, and the recorded table of training steps."""

import csv
import json
from pathlib import Path
from unittest import mock

import torch
import transformers
from job_spec import JobSpec
from model_tracer import trace_model
from torch.profiler import ProfilerActivity, profile
from trace_replay import replay_pass, request_trace, round_to_blocks
from training_job import Job
from transformers.cache_utils import DynamicLayer

TABLE_PATH = Path(__file__).resolve().parents[1] / "workload/pytorch_memory.tsv"
SMALL_SIZES = {
    **{"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 6},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
SMALL_ENCODER = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 5, "num_attention_heads": 4}
SMALL_VISION = {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 128}
# By class name: the config's values and the request's options. The built-in engine covers none of these.
SMALL_MODELS = {
    "MixtralForCausalLM": (SMALL_SIZES, {}),
    "Qwen3MoeForCausalLM": (SMALL_SIZES | {"num_experts": 16, "moe_intermediate_size": 64}, {}),
    "Gemma2ForCausalLM": (SMALL_SIZES | {"head_dim": 32, "num_hidden_layers": 8, "sliding_window": 32}, {}),
    "Phi3ForCausalLM": (SMALL_SIZES, {}),
    "GPTNeoXForCausalLM": (SMALL_SIZES, {}),
    "Olmo2ForCausalLM": (SMALL_SIZES, {}),
    "ModernBertForMaskedLM": (SMALL_SIZES | {"cls_token_id": 3, "sep_token_id": 4}, {}),
    "T5ForConditionalGeneration": (
        {"vocab_size": 512, "d_model": 128, "d_ff": 256, "d_kv": 16, "decoder_start_token_id": 0},
        {},
    ),
    "Dinov2ForImageClassification": (SMALL_ENCODER, {"seq_len": None}),
    "WhisperForConditionalGeneration": (
        {"vocab_size": 512, "d_model": 96, "max_source_positions": 200, "encoder_ffn_dim": 256, "decoder_ffn_dim": 256}
        | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1},
        {},
    ),
    "Wav2Vec2ForCTC": (SMALL_ENCODER | {"conv_dim": [8] * 7}, {}),
    "Qwen2_5_VLForConditionalGeneration": (
        {
            "text_config": SMALL_SIZES | {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 6, 6]}},
            "vision_config": SMALL_VISION | {"fullatt_block_indexes": [1]},
            **{"image_token_id": 5, "video_token_id": 6, "vision_start_token_id": 7, "vision_end_token_id": 8},
        },
        {"image_size": 112},
    ),
}


def make_small_request(class_name):
    """Returns the config and the options of a model in SMALL_MODELS."""
    values, options = SMALL_MODELS[class_name]
    model_type = getattr(transformers, class_name).config_class.model_type
    return {"architectures": [class_name], "model_type": model_type, **values}, {"seq_len": 128, **options}


def measure_real_peak(spec, batch_size):
    """Returns the peak bytes that the CPU allocator reports in a real forward and backward pass."""
    job = Job(spec)
    inputs = job.make_inputs(batch_size, "cpu")
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        job.run_forward(job.model, inputs)[0].backward()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    live_bytes = peak_bytes = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live_bytes += event.nbytes()
        peak_bytes = max(peak_bytes, live_bytes)
    return peak_bytes


def compare_with_real_pass(class_name, batch_size=4):
    """Returns the ratio of the traced peak to the real one. Neither counts the weights or the inputs."""
    config, options = make_small_request(class_name)
    spec = JobSpec(config, **options)
    traced_pass = trace_model(spec, [batch_size], emulates_cuda=False)["passes"][0]
    torch.manual_seed(0)
    return replay_pass({**traced_pass, "persistent": []})[0] / measure_real_peak(spec, batch_size)


def read_table_rows():
    """Returns the rows that describe one process and one micro-batch. The others differ only in the C++ loop."""
    rows = csv.DictReader(TABLE_PATH.read_text().splitlines(), delimiter="\t")
    return [row for row in rows if row["variant"].partition("=")[0] in ("-", "kept-outputs", "lora")]


def initialize_cache_in_key_type(layer, key_states, *_):
    """The table is from transformers 5.17, which promotes cached values to the keys' type. Later versions do not."""
    layer.keys, layer.values = (torch.tensor([], dtype=key_states.dtype) for _ in range(2))
    layer.device, layer.is_initialized = key_states.device, True


def compare_with_table_row(row):
    """Returns the ratio of the traced peak of a training step to the row's."""
    options = {
        "precision": row["precision"],
        "attention": "eager" if row["attention"] == "eager" else "sdpa",
        "checkpointing": row["checkpointing"] == "on",
        "seq_len": None if row["seq_len"] == "-" else int(row["seq_len"]),
        "packed": row["padding"] == "off",
        "disables_kv_cache": row["use_cache"] == "off",
    }
    if row["variant"].startswith("lora="):
        rank, targets, dropout = row["variant"].removeprefix("lora=").split(":")
        options |= {"lora_rank": int(rank), "lora_targets": targets.split(","), "lora_dropout": float(dropout)}
    config = json.loads((TABLE_PATH.parent / "configs" / row["config"]).read_text())
    with mock.patch.object(DynamicLayer, "lazy_initialization", initialize_cache_in_key_type):
        response = request_trace(config, [int(row["batch"])], **options)
    assert "error" not in response, response
    parameters, traced_pass = response["parameters"], response["passes"][0]
    assert sum(p["elements"] for p in parameters if not p["adapter"]) == int(row["parameters"])
    sizes = [round_to_blocks(p["elements"] * p["element_bytes"]) for p in parameters]
    keeps_outputs = row["variant"] == "kept-outputs"
    peak_bytes, markers = replay_pass(traced_pass, keeps_outputs, counts_scratch=False)
    gradient_bytes = sum(sizes[marker[1]] for marker in markers if marker[0] == "gradient")
    output_bytes = markers[-1][-1] - replay_pass(traced_pass)[1][-1][-1]
    if keeps_outputs:  # The previous step's outputs stay allocated until the forward pass returns.
        forward_events = traced_pass["events"][: traced_pass["events"].index(("forward_end",))]
        forward_peak_bytes, _ = replay_pass({**traced_pass, "events": forward_events}, True, False)
        peak_bytes = max(peak_bytes, forward_peak_bytes + output_bytes)
    if row["optimizer"] == "adamw":  # The foreach implementation has a temporary for each gradient.
        input_bytes = sum(traced_pass["bytes"][allocation] for allocation in traced_pass["persistent"])
        peak_bytes = max(peak_bytes, 2 * gradient_bytes + input_bytes + output_bytes)
    state_bytes = gradient_bytes * (1 if row["optimizer"] == "sgd" else 2)
    return (sum(sizes) + state_bytes + peak_bytes) / int(row["peak_bytes"])
