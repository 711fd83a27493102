"""Imports modules as the job would, then runs a GEMM and a convolution in each framework among them.

Triton compiles its launcher and a kernel, and runs it if PyTorch can use a GPU.

Usage: python -c THIS none|cpu|gpu MODULE...

Runs in the job's interpreter, which may be as old as 3.6. gpucheck parses the lines that start with `gpucheck: `.
"""

import importlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from typing import Any, Callable, Dict, Tuple  # noqa: UP035

# All inputs are ones, so each output element equals its number of terms, exactly and in any precision.
SIDE = 64
IMAGE = (2, 8, 16, 16)
FILTER = (8, 8, 3, 3)
EXPECTED = (SIDE, 8 * 3 * 3)
TOLERANCE = 0.25

COMPILER_FAILURE_STATUS = 86  # Also in import_trial.cpp.
TRITON_KERNEL = f"""
import triton
import triton.language as tl

@triton.jit
def store_indices(output):
    indices = tl.arange(0, {SIDE})
    tl.store(output + indices, indices)
"""

Results = Tuple[Any, Any]  # noqa: UP006


def run_torch(on_gpu: bool) -> Results:
    torch = importlib.import_module("torch")
    device = "cuda" if on_gpu else "cpu"
    matrix = torch.ones(SIDE, SIDE, device=device)
    image = torch.nn.functional.conv2d(torch.ones(IMAGE, device=device), torch.ones(FILTER, device=device))
    return (matrix @ matrix).flatten().tolist(), image.flatten().tolist()


def run_jax(on_gpu: bool) -> Results:
    jax = importlib.import_module("jax")
    device = jax.devices("gpu" if on_gpu else "cpu")[0]
    matrix, image, weights = (jax.device_put(jax.numpy.ones(shape), device) for shape in ((SIDE, SIDE), IMAGE, FILTER))
    return (matrix @ matrix).ravel().tolist(), jax.lax.conv(image, weights, (1, 1), "VALID").ravel().tolist()


def run_tensorflow(on_gpu: bool) -> Results:
    tf = importlib.import_module("tensorflow")
    if on_gpu and not tf.config.list_physical_devices("GPU"):
        raise RuntimeError("TensorFlow found no usable GPU")
    with tf.device("GPU:0" if on_gpu else "CPU:0"):
        matrix = tf.ones((SIDE, SIDE))
        image = tf.nn.conv2d(tf.ones((2, 16, 16, 8)), tf.ones((3, 3, 8, 8)), 1, "VALID")
        return (matrix @ matrix).numpy().ravel(), image.numpy().ravel()


def run_mxnet(on_gpu: bool) -> Results:
    mx = importlib.import_module("mxnet")
    with mx.gpu(0) if on_gpu else mx.cpu():
        matrix = mx.nd.ones((SIDE, SIDE))
        image = mx.nd.Convolution(mx.nd.ones(IMAGE), mx.nd.ones(FILTER), kernel=(3, 3), num_filter=8, no_bias=True)
        return mx.nd.dot(matrix, matrix).asnumpy().ravel(), image.asnumpy().ravel()


def run_nnabla(on_gpu: bool) -> Results:
    nn = importlib.import_module("nnabla")
    functions = importlib.import_module("nnabla.functions")
    context = importlib.import_module("nnabla.ext_utils").get_extension_context("cudnn" if on_gpu else "cpu")
    with nn.context_scope(context), nn.auto_forward():
        matrix, image, weights = (functions.constant(1, shape) for shape in ((SIDE, SIDE), IMAGE, FILTER))
        return functions.affine(matrix, matrix).d.ravel(), functions.convolution(image, weights).d.ravel()


def run_cupy(on_gpu: bool) -> Results:
    cupy = importlib.import_module("cupy" if on_gpu else "numpy")
    matrix = cupy.ones((SIDE, SIDE), "float32")
    signal = cupy.convolve(cupy.ones(256, "float32"), cupy.ones(EXPECTED[1], "float32"), "valid")
    return (matrix @ matrix).ravel().tolist(), signal.round().tolist()  # The convolution may use an FFT.


FRAMEWORKS: Dict[str, Callable[[bool], Results]] = {  # noqa: UP006
    "torch": run_torch,
    "jax": run_jax,
    "tensorflow": run_tensorflow,
    "mxnet": run_mxnet,
    "nnabla": run_nnabla,
    "cupy": run_cupy,
}


def report_step(description: str) -> None:
    sys.stderr.flush()
    print("\ngpucheck: " + description, flush=True)


def build_triton_module(directory: str) -> None:
    """Builds a C extension module with the compiler and the headers that Triton uses for its launcher."""
    if not importlib.util.find_spec("triton.runtime.build"):
        return  # Triton 2 cannot build without a driver.
    report_step("compiling a C module with Triton")
    build = importlib.import_module("triton.runtime.build")._build
    source_path = os.path.join(directory, "launcher.c")
    with open(source_path, "w") as source:
        source.write("#include <Python.h>\nint get_api_version(void) { return PYTHON_API_VERSION; }\n")
    # The remaining parameters are lists of directories, libraries and flags, whose number depends on the release.
    list_count = build.__code__.co_argcount - len(build.__defaults__ or ()) - 3
    try:
        build("launcher", source_path, directory, *([] for _ in range(list_count)))
    except subprocess.CalledProcessError as error:
        # A traceback would displace the compiler's message from the evidence.
        print(f"{error.cmd[0]} exited with status {error.returncode}", flush=True)
        sys.exit(COMPILER_FAILURE_STATUS)


def run_triton(on_gpu: bool, directory: str) -> None:
    triton = importlib.import_module("triton")
    build_triton_module(directory)
    # Triton reads a kernel's source from its file.
    with open(os.path.join(directory, "gpucheck_kernel.py"), "w") as source:
        source.write(TRITON_KERNEL)
    sys.path.insert(0, directory)
    kernel = importlib.import_module("gpucheck_kernel").store_indices
    torch = None
    if on_gpu and importlib.util.find_spec("torch"):
        report_step("importing PyTorch for the Triton kernel")
        torch = importlib.import_module("torch")
    if torch and torch.cuda.is_available():
        report_step("compiling and running a Triton kernel")
        indices = torch.zeros(SIDE, dtype=torch.int32, device="cuda")
        kernel[(1,)](indices)
        if indices.tolist() != list(range(SIDE)):
            raise ArithmeticError(f"the kernel stored {indices.tolist()}, expected 0 to {SIDE - 1}")
    elif importlib.util.find_spec("triton.backends") and "nvidia" in triton.backends.backends:
        report_step("compiling a Triton kernel for sm_80")
        target = importlib.import_module("triton.backends.compiler").GPUTarget("cuda", 80, 32)
        name = 0 if triton.__version__.startswith(("3.0.", "3.1.")) else "output"
        triton.compile(triton.compiler.ASTSource(kernel, {name: "*i32"}), target=target)


def import_module(module: str) -> None:
    if module.split(".")[0] == "mpi4py":
        # Only mpi4py.MPI loads the MPI library. It must not call MPI_Init, which each rank may call only once.
        importlib.import_module("mpi4py").rc.initialize = False
        importlib.import_module("mpi4py.MPI")
    loaded = importlib.import_module(module)
    if module == "torch" and hasattr(loaded, "zeros") and importlib.util.find_spec("numpy"):
        loaded.zeros(1).numpy()  # On import, PyTorch only warns about an incompatible NumPy.


def main() -> None:
    device, *modules = sys.argv[1:]
    for module in modules:
        report_step("import " + module)
        import_module(module)
    for name, run_framework in FRAMEWORKS.items():
        if device == "none" or name not in (module.split(".")[0] for module in modules):
            continue
        report_step(f"a GEMM and a convolution in {name}")
        for values, expected in zip(run_framework(device == "gpu"), EXPECTED):  # noqa: B905
            # Winograd and FFT convolutions have rounding error.
            mismatches = [value for value in values if not abs(value - expected) < TOLERANCE]
            if mismatches:
                raise ArithmeticError(
                    f"{len(mismatches)} of {len(values)} results are wrong: got {mismatches[0]}, expected {expected}"
                )
    if "triton" in (module.split(".")[0] for module in modules) and os.environ.get("TRITON_INTERPRET") != "1":
        with tempfile.TemporaryDirectory() as directory:
            os.environ["TRITON_CACHE_DIR"] = directory  # A warm cache would skip the compilers.
            run_triton(device == "gpu", directory)
    report_step("done")


main()
