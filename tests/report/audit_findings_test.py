"""The findings of `gpucheck libs` for optional modules, and the shell quoting of its fixes."""

import json
import re
import subprocess
import unittest

from support import CommandTest


class AuditFindingsTest(CommandTest):
    def compile_library(self, path, missing_library=None):
        """Builds a Python extension at `path` that depends on `missing_library`."""
        target = self.directory / path
        target.parent.mkdir(parents=True, exist_ok=True)
        self.write_file("module.c", f"void PyInit_{target.stem}(void) {{}}\n")
        compiler = ["cc", "-shared", "-fPIC", "-nostdlib", "module.c"]
        dependencies = []
        if missing_library:
            subprocess.run(
                [*compiler, "-o", "needed", f"-Wl,-soname,{missing_library}"], cwd=self.directory, check=True
            )
            dependencies = ["-Wl,--no-as-needed", "./needed"]
        subprocess.run([*compiler, "-o", target, *dependencies], cwd=self.directory, check=True)

    def create_environment(self):
        subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", self.directory / "venv"], check=True)
        (self.directory / "site").symlink_to(next(self.directory.glob("venv/lib/python3*/site-packages")))

    def run_audit(self, *arguments, status):
        findings = json.loads(self.run_gpucheck("libs", *arguments, "--json", "-", status=status).stdout)["findings"]
        return [finding for finding in findings if finding["check"] != "libraries.cpu-only"]

    def get_arguments(self, command):
        """Returns the argv that a shell passes to the program of `command`, and asserts that it runs nothing else."""
        shell = subprocess.run(["bash", "-c", f"printf '%s\\0' {command}"], cwd=self.directory, capture_output=True)
        self.assertFalse((self.directory / "y").exists(), command)
        return shell.stdout.decode().split("\0")[:-1]

    def test_a_library_name_is_quoted_in_a_fix(self):
        for name in ("libx$(touch y).so", "libx`touch y`.so", "libx';touch y;'.so", "libx\ntouch y\n.so"):
            with self.subTest(name):
                self.compile_library("plugin.so", name)
                fix = self.run_audit("plugin.so", status=1)[0]["fix"]
                apt, dnf = re.search(r"(?s)\((apt-file .*), or (dnf .*)\)$", fix).groups()
                self.assertEqual(self.get_arguments(apt), ["apt-file", "search", name])
                self.assertEqual(self.get_arguments(dnf), ["dnf", "provides", "*/" + name])
                self.assertNotIn("\n", fix)

    def test_a_package_name_is_quoted_in_a_fix(self):
        self.create_environment()
        (self.directory / "site/pip").mkdir()
        self.write_file("site/pip/__init__.py", "")  # Otherwise the fix has a second command, which installs pip.
        self.compile_library("site/tool/_C.so", "libmpi.so.999")
        self.write_file("site/tool/__init__.py", "from . import _C\n")
        (self.directory / "site/tool$(>y)-1.0.dist-info").mkdir()
        self.write_file("site/tool$(>y)-1.0.dist-info/RECORD", "tool/_C.so,,\n")
        fix = self.run_audit("venv", status=1)[0]["fix"]
        self.assertEqual(self.get_arguments(fix.split("or else: ")[1])[-1], "tool$(>y)")

    def test_an_optional_framework_module_may_have_a_missing_dependency(self):
        self.create_environment()
        self.compile_library("site/torch/_C.so")
        self.compile_library("site/torch/_nccl_ep.so", "libnccl_ep.so.0")
        self.write_file("site/torch/__init__.py", "from torch import _C\n")
        self.write_file("site/torch/version.py", "__version__ = '2.16.0'\ncuda = None\n")
        self.assertEqual(self.run_audit("venv", status=0), [])
        self.assertIn("libnccl_ep.so.0", self.run_audit("venv", "--import", "torch._nccl_ep", status=1)[0]["summary"])

    def test_a_package_within_a_namespace_package_is_not_optional(self):
        self.create_environment()
        self.compile_library("site/nvidia/dali/backend.so", "libabsent.so.1")
        self.write_file("site/nvidia/dali/__init__.py", "def load():\n    from . import backend\n")
        self.assertEqual([finding["severity"] for finding in self.run_audit("venv", status=0)], ["note"])
        self.write_file("site/nvidia/dali/__init__.py", "from . import backend\n")
        self.assertIn("nvidia.dali.backend would not load", self.run_audit("venv", status=1)[0]["summary"])


if __name__ == "__main__":
    unittest.main()
