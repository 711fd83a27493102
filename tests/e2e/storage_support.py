"""Runs the storage stage on real mounts, in a mount namespace that ends with the test process."""

import os
import subprocess
import sys
import unittest

from support import ENVIRONMENT, CommandTest

STORAGE_ONLY = ["--device", "cpu", "--only", "storage", "--json", "out.json"]
CACHE_VARIABLE_PREFIXES = ("TRITON_", "TORCH", "HF_", "HUGGINGFACE_", "TRANSFORMERS_", "XDG_CACHE", "TMP", "TEMP")
SKIP_STATUS = 77


class StorageTest(CommandTest):
    def setUp(self):
        super().setUp()
        self.directory = self.directory.resolve()
        self.variables = {"HOME": str(self.make_directory("home")), "TMPDIR": str(self.make_directory("tmp"))}

    def make_directory(self, name):
        (self.directory / name).mkdir(parents=True)
        return self.directory / name

    def mount_tmpfs(self, name, options, is_full=False):
        path = self.make_directory(name)
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "none", path], check=True)
        self.addCleanup(subprocess.run, ["umount", "--lazy", path], check=True)
        if is_full:
            (path / "fill").write_bytes(bytes(os.statvfs(path).f_bavail * os.statvfs(path).f_frsize))
        return path

    def run_after_setup(self, setup, *command):
        """Runs `command` in a shell that first runs the lines of `setup`."""
        return subprocess.run(
            ["bash", "-ec", f'{setup}\nexec "$@"', "bash", *command],
            cwd=self.directory,
            env=ENVIRONMENT | self.variables,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=120,
        )

    def run_storage(self, *arguments, setup="", launcher=()):
        """Returns one line for each finding, and stores the report."""
        result = self.run_after_setup(setup, *launcher, "gpucheck", *STORAGE_ONLY, *arguments)
        if result.returncode == SKIP_STATUS:
            self.skipTest("network namespaces are not permitted")
        self.output = result.stdout + result.stderr
        self.assertIn(result.returncode, (0, 1), self.output)
        self.report = self.read_report()
        self.findings = self.report["findings"]
        self.assertEqual(result.returncode == 1, self.report["verdict"] == "fail", self.output)
        return [f"{finding['severity']} {finding['check']}: {finding['summary']}" for finding in self.findings]


def run_in_mount_namespace():
    if "STORAGE_TEST_NAMESPACE" not in os.environ:
        unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() != 0 else [])]
        if subprocess.run([*unshare, "mount", "-t", "tmpfs", "none", "/run"], check=False).returncode != 0:
            sys.exit(SKIP_STATUS)
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith(CACHE_VARIABLE_PREFIXES)
        }
        os.execvpe(
            "unshare", [*unshare, sys.executable, "-B", *sys.argv], environment | {"STORAGE_TEST_NAMESPACE": "1"}
        )
    unittest.main()
