"""Traces many architectures in one process, and compares the traces with independent references.

Usage: architectures_check.py [CONFIG_DIRECTORY] [--part PART]... [--sample N]
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from trace_replay import find_fit_error, replay_pass, request_trace

# isort: split
import torch
import transformers
from job_spec import JobSpec
from model_tracer import trace_model
from reference_steps import SMALL_MODELS, TABLE_PATH, compare_with_real_pass, compare_with_table_row, read_table_rows
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

MIN_CONFIG_FRACTION, MIN_CAUSAL_FRACTION = 27 / 28, 0.9
ENGINE_TOLERANCE, REAL_PASS_TOLERANCE, LOOP_TOLERANCE = 0.02, 0.05, 0.005
# The default configs of these model types are incomplete, or select a mode in which the model cannot train.
REQUIRED_VALUES = {
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "blenderbot": {"use_cache": False},
    "blt": {"use_cache": False},
    "dbrx": {"attn_config": {"rope_theta": 500000, "clip_qkv": 8}},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "granitemoehybrid": {"use_cache": False},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "reformer": {"is_decoder": True, "axial_pos_shape": [8, 16]},
    "xlstm": {"use_cache": False},
    "xmod": {"default_language": "en_XX"},
}
SEQ_LENS = {"got_ocr2": 512, "gemma3": 512}  # An image takes more than the default of 128 tokens.


def print_result(name, is_passed, detail):
    print(f"{'ok' if is_passed else 'FAIL':5} {name:60} {detail}"[:300], flush=True)
    return is_passed


def check_trace(name, config, **options):
    """Returns whether `config` is traced, and whether its trace is valid if it is."""
    response = request_trace(config, precision="bf16-mixed", **options)
    if error := response.get("error"):
        print(f"skip  {name:60} {error['kind']}: {error['message']}"[:300], flush=True)
        return False, True
    if fit_error := find_fit_error(response):
        return True, print_result(name, False, fit_error)
    traced_pass, ratio = response["passes"][0], 1
    peak_bytes, markers = replay_pass(traced_pass)
    if ("repeat_end",) in traced_pass["events"]:
        spec = JobSpec(config, precision="bf16-mixed", **options)
        full_peak_bytes, full_markers = replay_pass(trace_model(spec, [2], skips_blocks=False)["passes"][0])
        ratio = peak_bytes / full_peak_bytes
        if [marker[:-1] for marker in markers] != [marker[:-1] for marker in full_markers]:
            return True, print_result(name, False, "the loops have other blocks or gradients than the full trace")
    return True, print_result(name, abs(ratio - 1) <= LOOP_TOLERANCE, f"loops / full trace {ratio:.4f}")


def summarize_traces(subject, results, min_fraction):
    traced_count = sum(is_traced for is_traced, _ in results)
    is_passed = traced_count >= min_fraction * len(results) > 0 and all(is_valid for _, is_valid in results)
    return print_result(subject, is_passed, f"{traced_count} of {len(results)} traced")


def check_configs(arguments):
    results = {}
    for path in sorted(arguments.configs.glob("*.json"))[:: arguments.sample]:
        config = json.loads(path.read_text())
        architecture = config.get("model_type") or config.get("_class_name") or path.stem
        results.setdefault(architecture, []).append(check_trace(path.stem, config))
    merged = [tuple(map(all, zip(*outcomes, strict=True))) for outcomes in results.values()]
    return summarize_traces(f"the architectures in {arguments.configs.name}", merged, MIN_CONFIG_FRACTION)


def check_causal_models(arguments):
    results = []
    for model_type, name in list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items())[:: arguments.sample]:
        config = {"model_type": model_type, "architectures": [name], **REQUIRED_VALUES.get(model_type, {})}
        results.append(check_trace(model_type, config, seq_len=SEQ_LENS.get(model_type, 128)))
    return summarize_traces("the causal language models", results, MIN_CAUSAL_FRACTION)


def check_ratios(subject, ratios, tolerance):
    errors = []
    for name, ratio in ratios:
        errors.append(abs(ratio - 1))
        print_result(name, errors[-1] <= tolerance, f"{ratio:.4f}")
    return print_result(subject, max(errors) <= tolerance, f"{len(errors)} cases, largest error {max(errors):.2%}")


def check_real_passes(arguments):
    ratios = ((name, compare_with_real_pass(name)) for name in list(SMALL_MODELS)[:: arguments.sample])
    return check_ratios("traced / real CPU pass", ratios, REAL_PASS_TOLERANCE)


def check_table(arguments):
    rows = read_table_rows()[:: arguments.sample]
    ratios = ((" ".join(list(row.values())[:-2]), compare_with_table_row(row)) for row in rows)
    return check_ratios("traced / recorded step", ratios, ENGINE_TOLERANCE)


def estimate_peak(engine, *options):
    command = [Path(os.environ["BUILD_DIR"], "bin/gpucheck"), "batch", "--estimate", "--memory", "1024GiB", *options]
    command += ["--engine", engine, "--program", sys.executable, "--print", "batch.peak_tensor_bytes"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return int(result.stdout)


def check_engines(arguments):
    specs = [
        "--precision bf16",
        "--precision bf16-mixed --ranks 8 --shard fsdp",
        "--precision bf16-mixed --ranks 2 --lora-rank 16 --checkpointing",
        "--precision fp32 --attention eager --ranks 4 --shard zero1",
        "--precision bf16-mixed",
        "--precision bf16 --lora-rank 16 --checkpointing --quantize nf4",
        "--precision bf16-mixed --lora-rank 16 --quantize int8",
    ]

    def compare_engines(index, path):
        spec = specs[0 if path.stem.startswith("resnet") else index % len(specs)]
        options = ["--model", path, "--batch-size", "8", *spec.split()]
        return f"{path.stem} {spec}", estimate_peak("pytorch", *options) / estimate_peak("builtin", *options)

    cases = list(enumerate(sorted((TABLE_PATH.parent / "configs").glob("*.json"))))[:: arguments.sample]
    return check_ratios("pytorch / builtin engine", (compare_engines(*case) for case in cases), ENGINE_TOLERANCE)


def main():
    parts = {
        "configs": check_configs,
        "causal": check_causal_models,
        "real": check_real_passes,
        "table": check_table,
        "engines": check_engines,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="?", type=Path, default=TABLE_PATH.parent / "configs")
    parser.add_argument("--part", action="append", choices=parts, help="default: all of them")
    parser.add_argument("--sample", type=int, default=1, metavar="N", help="run every Nth case")
    arguments = parser.parse_args()
    print(f"PyTorch {torch.__version__}, transformers {transformers.__version__}")
    results = [parts[name](arguments) for name in arguments.part or parts]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
