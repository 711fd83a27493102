"""Runs the tracer in this process, and replays its passes independently of gpucheck's C++."""

import collections
import gc
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "workload/pytorch"))
import trace_server

trace_server.configure_process()
BLOCK_BYTES = 512


def request_trace(config, batch_sizes=(2, 3, 4), **options):
    response = trace_server.handle_request({"config": config, "batch_sizes": list(batch_sizes), **options})
    gc.collect()
    gc.freeze()
    return response


def expand_events(events):
    """Yields `events` with each loop unrolled."""
    iterator = iter(events)
    for event in iterator:
        if event[0] != "repeat":
            yield event
            continue
        _, count, block_stride, parameter_stride = event
        body = list(iter(iterator.__next__, ("repeat_end",)))
        for iteration in range(count):
            for kind, index, *rest in body:
                is_marker = kind.startswith(("forward", "backward"))
                stride = parameter_stride if kind == "gradient" else block_stride if is_marker else 0
                yield kind, index + iteration * stride, *rest


def round_to_blocks(byte_count):
    return -(-byte_count // BLOCK_BYTES) * BLOCK_BYTES


def replay_pass(traced_pass, keeps_outputs=False, counts_scratch=True):
    """Returns the peak bytes without the parameters, and each marker or gradient with the live bytes at that event."""
    sizes = [round_to_blocks(size) for size in traced_pass["bytes"]]
    for allocation in () if counts_scratch else traced_pass["scratch"]:
        sizes[allocation] = 0
    kept = set(traced_pass["outputs"] if keeps_outputs else ())
    instance_counts = collections.Counter()
    peak_bytes = live_bytes = sum(sizes[allocation] for allocation in traced_pass["persistent"])
    markers = []
    for kind, *arguments in expand_events(traced_pass["events"]):
        if kind == "alloc":
            instance_counts[arguments[0]] += 1
            live_bytes += sizes[arguments[0]]
            peak_bytes = max(peak_bytes, live_bytes)
        elif not kind.startswith("free"):
            markers.append((kind, *arguments[:1], live_bytes))
        elif arguments[0] not in kept:
            assert instance_counts[arguments[0]] > 0, f"{kind} of {arguments[0]}, which is not allocated"
            count = instance_counts[arguments[0]] if kind == "free_all" else 1
            instance_counts[arguments[0]] -= count
            live_bytes -= count * sizes[arguments[0]]
    return peak_bytes, markers


def find_fit_error(response):
    """Returns why three equally spaced passes cannot be extrapolated to other batch sizes, or None."""
    first, second, third = response["passes"]
    if not first["events"] == second["events"] == third["events"]:
        return "the events depend on the batch size"
    for sizes in zip(first["bytes"], second["bytes"], third["bytes"], strict=True):
        if sizes[0] + sizes[2] != 2 * sizes[1]:
            return f"the sizes {sizes} are not affine"
    return None
