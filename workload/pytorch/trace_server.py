"""Handles each JSON line on standard input with the trace of a model, or with a typed error, on standard output.

A request has the fields of `JobSpec` and `batch_sizes`. A response describes the model and its parameters, and has one
pass for each batch size: `bytes` by allocation id, and these `events`:

    alloc ID, free ID              `free` takes the newest instance of the id; `free_oldest` and `free_all` also exist
    forward_begin BLOCK            likewise forward_end_block, backward_begin and backward_end
    forward_end                    the loss exists, and the other outputs have been dropped
    gradient PARAMETER ID          the allocation has become the parameter's gradient, and no event frees it
    repeat COUNT BLOCKS PARAMETERS a loop up to `repeat_end`; each iteration adds the two strides to the indices

This module also runs in interpreters that are too old for the others, to report their version.
"""

import gc
import importlib
import json
import os
import re
import sys
import traceback
import warnings
from typing import Any

MINIMUM_PYTHON_VERSION = (3, 10)
MINIMUM_VERSIONS = {"torch": (2, 6), "transformers": (4, 56)}
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "USE_HUB_KERNELS": "NO",
    "TRANSFORMERS_VERBOSITY": "error",
    "DIFFUSERS_VERBOSITY": "error",
    "OMP_NUM_THREADS": "1",
}
# Their kernels need a GPU. Without them, transformers runs its PyTorch implementation of the same layers.
KERNEL_PACKAGES = ("apex", "causal_conv1d", "fla", "flash_attn", "kernels", "mamba_ssm", "xformers")


def describe_error(kind: str, message: str, package: Any = None) -> "dict[str, Any]":
    return {"error": {"kind": kind, "message": message, **({"package": package} if package else {})}}


def format_version(numbers: Any) -> str:
    return ".".join(map(str, numbers))


def find_environment_error() -> "dict[str, Any] | None":
    if sys.version_info[:2] < MINIMUM_PYTHON_VERSION:
        version, minimum = format_version(sys.version_info[:2]), format_version(MINIMUM_PYTHON_VERSION)
        return describe_error("unsupported_version", f"Python {version} is too old; expected {minimum} or later")
    for package, minimum_version in MINIMUM_VERSIONS.items():
        try:
            version = str(importlib.import_module(package).__version__)
        except Exception as error:
            return describe_error("missing_package", f"cannot import {package}: {error}", package)
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < minimum_version:
            message = f"{package} {version} is too old; expected {format_version(minimum_version)} or later"
            return describe_error("unsupported_version", message)
    return None


def describe_import_error(error: ImportError) -> "dict[str, Any]":
    message = " ".join(str(error).split())
    named = re.search(r"pip install (?:-\S+ )*([\w.-]+)", message)
    if named is None and not isinstance(error, ModuleNotFoundError):
        return describe_error("trace_failed", f"ImportError: {message}")
    package = named[1] if named else (error.name or "").partition(".")[0]
    return describe_error("missing_package", f"the model requires the package {package}: {message}", package)


def handle_request(request: "dict[str, Any]") -> "dict[str, Any]":
    environment_error = find_environment_error()
    if environment_error:
        return environment_error
    from job_spec import ModelError, describe_exception, parse_job_spec

    options = dict(request)
    batch_sizes = options.pop("batch_sizes")
    try:
        from model_tracer import trace_or_diagnose

        return trace_or_diagnose(parse_job_spec(options), batch_sizes)
    except ModelError as error:
        return describe_error(error.kind, str(error), error.package)
    except ImportError as error:
        return describe_import_error(error)
    except Exception as error:
        traceback.print_exc()
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((frame for frame in reversed(frames) if "modeling_" in frame.filename), frames[-1])
        location = f"{os.path.basename(frame.filename)}:{frame.lineno}"
        return describe_error("trace_failed", f"{describe_exception(error)} (in {frame.name}, {location})")


class ImportProgressReporter:
    """A finder that finds nothing. After each import it writes a space, which restarts gpucheck's timeout."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.module_count = descriptor, 0

    def find_spec(self, *_: Any, **__: Any) -> None:
        if len(sys.modules) > self.module_count:
            self.module_count = len(sys.modules)
            os.write(self.descriptor, b" ")


def configure_process() -> None:
    os.environ.update(ENVIRONMENT)
    warnings.simplefilter("ignore")
    hidden_modules: Any = dict.fromkeys(KERNEL_PACKAGES)
    sys.modules.update(hidden_modules)
    # A collection would free cyclic garbage at an arbitrary point of a pass. It also slows the import.
    gc.disable()


def main() -> None:
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    configure_process()
    reporter = ImportProgressReporter(responses.fileno())
    for index, line in enumerate(sys.stdin):
        sys.meta_path.insert(0, reporter)
        response = handle_request(json.loads(line))
        sys.meta_path.remove(reporter)
        print(json.dumps(response, separators=(",", ":")), file=responses, flush=True)
        if index == 0:
            gc.freeze()  # Excludes the imported modules from the collections.
        gc.collect()
    os._exit(0)  # PyTorch's teardown takes a second.


if __name__ == "__main__":
    main()
