"""Compares the storage stage with real PyTorch, Triton and Hugging Face programs. scripts/test-storage runs it."""

import json
import os
import random
import shlex

from storage_support import StorageTest, run_in_mount_namespace

PYTORCH_PYTHON = os.environ["PYTORCH_PYTHON"]  # With transformers.
CUDA_PYTORCH_PYTHON = os.environ["CUDA_PYTORCH_PYTHON"]
# Before its first kernel, Triton compiles a C module and stores it in its cache.
TRITON_JOB = """
from triton.runtime.build import compile_module_from_src
compile_module_from_src('''#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "m", 0, -1};
PyMODINIT_FUNC PyInit_m(void) { return PyModule_Create(&definition); }''', "m")
"""
LOADER_JOB = """
list(torch.utils.data.DataLoader(torch.zeros(600, 4), num_workers=1, timeout=20))
"""
# Each prints, for each environment in its argument, the paths that the packages select.
LOCATE_PROLOGUE = """
import importlib, json, os, sys, tempfile
def iterate_environments():
    for environment in json.loads(sys.argv[1]):
        os.environ.clear()
        os.environ.update(environment)
        tempfile.tempdir = None
        yield
"""
LOCATE_TRITON = """
import triton.knobs
print(json.dumps([{"triton": importlib.reload(triton.knobs).cache.dir} for _ in iterate_environments()]))
"""
LOCATE_OTHERS = """
from huggingface_hub import constants
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.utils.cpp_extension import _get_build_directory
def locate_extensions():
    root = os.path.dirname(_get_build_directory("name", False))
    return root if "TORCH_EXTENSIONS_DIR" in os.environ else os.path.dirname(root)
print(json.dumps([
    {"temporary": tempfile.gettempdir(), "inductor": cache_dir(), "extensions": locate_extensions(),
     "hub": importlib.reload(constants).HF_HUB_CACHE, "xet": constants.HF_XET_CACHE} for _ in iterate_environments()]))
"""


class RealProgramTest(StorageTest):
    def assert_job_fails(self, setup, python, code, message):
        result = self.run_after_setup(setup, python, "-c", code)
        self.assertNotEqual(result.returncode, 0)
        self.assertRegex(result.stderr, message)

    def assert_job_passes(self, setup, python, code):
        result = self.run_after_setup(setup, python, "-c", code)
        self.assertEqual(result.returncode, 0, result.stderr)

    def test_triton_compiles_after_the_fix(self):
        for path, message in {
            self.mount_tmpfs("full", "size=64k", is_full=True): "No space left on device",
            self.mount_tmpfs("read-only", "ro"): "Read-only file system",
            self.mount_tmpfs("noexec", "noexec"): "failed to map segment",
            "": "Could not create or locate cache dir",
        }.items():
            with self.subTest(message):
                setup = f"export TRITON_CACHE_DIR={path}\n"
                self.assert_job_fails(setup, CUDA_PYTORCH_PYTHON, TRITON_JOB, message)
                (line,) = self.run_storage("--program", CUDA_PYTORCH_PYTHON, setup=setup)
                self.assertIn(f"warn storage.cache: the Triton cache {path}", line)
                setup += self.findings[0]["fix"]
                self.assert_job_passes(setup, CUDA_PYTORCH_PYTHON, TRITON_JOB)
                self.assertEqual(self.run_storage("--program", CUDA_PYTORCH_PYTHON, setup=setup), [])

    def test_a_data_loader_runs_after_the_fix_of_a_soft_limit(self):
        job = "import torch" + LOADER_JOB
        self.assert_job_fails("ulimit -Sn 256", PYTORCH_PYTHON, job, "Too many open files|ancdata")
        (line,) = self.run_storage("--program", PYTORCH_PYTHON, setup="ulimit -Sn 256")
        self.assertIn("warn storage.limits", line)
        self.assert_job_passes("ulimit -Sn 256\n" + self.findings[0]["fix"], PYTORCH_PYTHON, job)

    def test_a_data_loader_runs_after_the_fix_of_a_hard_limit(self):
        (line,) = self.run_storage("--program", PYTORCH_PYTHON, setup="ulimit -n 256")
        self.assertIn("warn storage.limits", line)
        statement = self.findings[0]["fix"].rsplit("call ", 1)[1]
        self.assert_job_passes("ulimit -n 256", PYTORCH_PYTHON, f"import torch; {statement}{LOADER_JOB}")

    def test_the_paths_are_those_that_the_packages_select(self):
        generator = random.Random(1)
        cache_names = "TRITON_CACHE_DIR TRITON_HOME TORCHINDUCTOR_CACHE_DIR TORCH_EXTENSIONS_DIR XDG_CACHE_HOME HF_HOME"
        cache_names += " HF_HUB_CACHE HUGGINGFACE_HUB_CACHE HF_XET_CACHE"
        forms = ["{}/NAME", "NAME/", "~/NAME", "{}/$PART/${{PART}}x/$UNSET", "a b/NAME"]
        choices = {
            name: [form.replace("NAME", name).format(self.directory) for form in forms] for name in cache_names.split()
        }
        choices |= {name: ["", str(self.make_directory(name))] for name in ("TMPDIR", "TEMP")}
        choices |= {"LOGNAME": ["", "domain\\user"], "USER": ["a:b"]}
        fixed = {"HOME": self.variables.pop("HOME"), "TMP": self.variables.pop("TMPDIR"), "PART": "part"}
        environments = [
            fixed | {name: generator.choice(values) for name, values in choices.items() if generator.random() < 0.35}
            for _ in range(60)
        ]
        for python, code in {CUDA_PYTORCH_PYTHON: LOCATE_TRITON, PYTORCH_PYTHON: LOCATE_OTHERS}.items():
            result = self.run_after_setup("", python, "-c", LOCATE_PROLOGUE + code, json.dumps(environments))
            self.assertEqual(result.returncode, 0, result.stderr)
            for environment, expected in zip(environments, json.loads(result.stdout), strict=True):
                assignments = shlex.join(f"{name}={value}" for name, value in environment.items())
                self.run_storage("--program", python, setup=f"unset LOGNAME USER; export {assignments}")
                paths = {row["kind"]: row["path"] for row in self.report["storage"]["directories"]}
                for kind, path in expected.items():
                    self.assertEqual(paths[kind], str(self.directory / path), (kind, environment))


if __name__ == "__main__":
    run_in_mount_namespace()
