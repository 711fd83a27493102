"""The storage stage, through the real executable, on real tmpfs and FUSE mounts."""

import errno
import os
import signal
import subprocess
import time

import fuse_server as fuse
from storage_support import STORAGE_ONLY, StorageTest, run_in_mount_namespace
from support import ALL_FORMAT_OPTIONS, ENVIRONMENT, SOURCE

# Without these capabilities, permission bits apply to root.
UNPRIVILEGED = ["setpriv", "--bounding-set", "-dac_override,-dac_read_search"]


def make_host_launcher(host_count, setup=":"):
    """Returns a launcher with one rank on each host, which first runs `setup` in the host's mount namespace."""
    script = f'{setup}\nexec "$0" "$@"'
    # Hydra forks rank 0 in its own mount namespace, so a host that starts later would inherit that rank's mounts.
    return [SOURCE / "tests/e2e/on-hosts", "mpich", str(host_count), "true", "unshare", "-m", "bash", "-ec", script]


class CacheTest(StorageTest):
    def make_python(self, *packages):
        """Returns a virtual environment with empty packages."""
        subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", self.directory / "venv"], check=True)
        for package in packages:
            directory = next(self.directory.glob("venv/lib/*/site-packages")) / package
            directory.mkdir()
            (directory / "__init__.py").touch()
        return ["--program", "venv/bin/python"]

    def test_a_healthy_host_passes_in_every_format_and_keeps_no_file(self):
        (self.make_directory("data/train") / "0.bin").write_text("sample")
        self.make_directory("runs")
        before = set(self.directory.rglob("*"))
        self.assertEqual(self.run_storage("--output-dir", "runs=1MiB", "--data-dir", "data", *ALL_FORMAT_OPTIONS), [])
        self.assertEqual({path.stem for path in set(self.directory.rglob("*")) - before}, {"out"})
        kinds = [row["kind"] for row in self.report["storage"]["directories"]]
        self.assertEqual(kinds, ["temporary", "triton", "inductor", "extensions", "hub", "output", "data"])
        self.assertRegex(self.output, r"ok +storage +7 directories")
        self.assertIn('name="storage"', self.read_file("out.xml"))
        self.assertIn('stage_status{stage="storage",status="pass"} 1', self.read_file("out.prom"))
        self.assertIn("7 directories", self.read_file("out.html"))
        # The indices of the other stages are those of the releases without this stage.
        for key, name in {"2": "devices", "5": "batch", "6": "storage", "storage": "storage"}.items():
            self.assertEqual(
                self.run_gpucheck("report", "out.json", "--print", f"stages.{key}.name").stdout, f"{name}\n"
            )

    def test_each_fault_of_a_cache_is_named_and_its_fix_works(self):
        (self.directory / "link").symlink_to("absent/cache")
        self.write_file("file", "")
        for path, predicate in {
            self.mount_tmpfs("full", "size=64k", is_full=True): "is on a full file system",
            self.mount_tmpfs("read only", "ro") / "not/created": "is on a read-only file system",
            self.mount_tmpfs("inodes", "nr_inodes=1"): "is on a file system with no free inodes",
            self.mount_tmpfs("few", "nr_inodes=20"): "is nearly out of inodes",
            self.mount_tmpfs("tiny", "size=1m"): "is nearly out of space",
            self.mount_tmpfs("noexec", "noexec"): "is on a noexec mount, from which compiled code cannot be loaded",
            self.mount_tmpfs("forbidden", "mode=555"): "is not writable",
            self.directory / "link": "does not exist",
            self.directory / "file": "is not a directory",
        }.items():
            with self.subTest(predicate):
                self.variables["TRITON_CACHE_DIR"] = str(path)
                expected = f"warn storage.cache: the Triton cache {path} {predicate}"
                self.assertEqual(self.run_storage(launcher=UNPRIVILEGED), [expected])
                self.assertEqual(self.findings[0]["cause"], "storage")
                self.assertEqual(self.run_storage(setup=self.findings[0]["fix"]), [])

    def test_a_read_only_home_matters_only_to_the_installed_packages(self):
        self.variables["HOME"] = str(self.mount_tmpfs("read-only", "ro"))
        self.assertEqual(self.run_storage("--program", "/bin/true"), [])
        self.assertRegex("\n".join(self.run_storage()), r"^note storage.cache: .*$")
        program = self.make_python("triton", "huggingface_hub", "datasets")
        self.assertRegex("\n".join(self.run_storage(*program)), r"^warn storage.cache: .*$")
        fix = self.findings[0]["fix"]
        self.assertRegex(fix, r"^export TRITON_CACHE_DIR=\S+ HF_HUB_CACHE=\S+ HF_DATASETS_CACHE=\S+\n")
        self.assertRegex("\n".join(self.run_storage(*program, "--import", "triton")), r"^fail storage.cache: .*$")
        self.assertEqual(self.run_storage(*program, setup=fix), [])

    def test_a_read_only_model_cache_is_healthy_offline(self):
        self.variables["HF_HOME"] = str(self.mount_tmpfs("models", "ro,noexec"))
        self.assertEqual(len(self.run_storage()), 1)
        self.assertEqual(self.run_storage(setup="export HF_HUB_OFFLINE=1"), [])

    def test_a_small_temporary_directory_is_healthy_and_a_full_or_missing_one_is_one_finding(self):
        self.variables["TMPDIR"] = str(self.mount_tmpfs("small", "size=16m"))
        self.assertEqual(self.run_storage(), [])
        for path in (self.mount_tmpfs("full", "size=4k", is_full=True), self.directory / "absent"):
            self.variables["TMPDIR"] = str(path)
            self.assertRegex("\n".join(self.run_storage()), r"^warn storage.temporary: .*$")
            self.assertEqual(self.run_storage(setup=self.findings[0]["fix"]), [])

    def test_the_default_inductor_cache_follows_python_to_a_writable_temporary_directory(self):
        self.variables["TMPDIR"] = str(self.mount_tmpfs("read-only", "ro"))
        lines = self.run_storage(*self.make_python("torch"), "--import", "torch._dynamo")
        self.assertRegex("\n".join(lines), r"^warn storage.temporary: .*$")

    def test_a_model_cache_is_not_moved_to_a_small_temporary_directory(self):
        self.variables["TMPDIR"] = str(self.mount_tmpfs("small", "size=16m"))
        self.variables["HF_HOME"] = str(self.mount_tmpfs("models", "ro"))
        self.assertEqual(len(self.run_storage()), 1)
        self.assertIn("HF_HUB_CACHE", self.findings[0]["fix"])
        self.assertNotIn(self.variables["TMPDIR"], self.findings[0]["fix"])

    def test_a_low_open_file_limit_is_reported_for_every_rank_and_its_fix_works(self):
        expected = "warn storage.limits: the open file limit (ulimit -n) is 256, too low for a data loader"
        self.assertEqual(self.run_storage(setup="ulimit -Sn 256", launcher=["mpirun.mpich", "-n", "2"]), [expected])
        self.assertEqual(self.findings[0]["ranks"], [0, 1])
        self.assertEqual(self.run_storage(setup="ulimit -Sn 256\n" + self.findings[0]["fix"]), [])
        self.assertEqual(self.run_storage(setup="ulimit -n 1024"), [])


class OptionTest(StorageTest):
    def test_output_sizes_on_one_file_system_add_up(self):
        path = self.mount_tmpfs("scratch", "size=100m")
        self.make_directory("scratch/lr=0.1")
        self.assertEqual(self.run_storage("--output-dir", "scratch/lr=0.1/=60MiB"), [])
        self.variables["GPUCHECK_OUTPUT_DIR"] = f"{path}=60MiB:{path}/lr=0.1/=60MiB"
        self.assertIn(f"fail storage.output: the output directory {path} has too little free space", self.run_storage())
        self.variables["GPUCHECK_OUTPUT_DIR"] = f"{path} = 60MiB , {path}/lr=0.1/ = 60MiB"
        self.assertIn(f"fail storage.output: the output directory {path} has too little free space", self.run_storage())

    def test_a_missing_output_directory_is_not_created(self):
        self.assertRegex(self.run_storage("--output-dir", "new")[0], "^note .* does not exist yet")
        self.assertRegex(self.run_storage("--output-dir", "new/run 1")[0], "^warn .* does not exist yet")
        self.assertFalse((self.directory / "new").exists())
        self.assertEqual(self.run_storage("--output-dir", "new/run 1", setup=self.findings[0]["fix"]), [])

    def test_each_fault_of_a_data_directory_is_named(self):
        self.make_directory("empty/lost+found")
        self.make_directory("empty/train/images")
        (self.make_directory("links") / "0").symlink_to("/absent/0")
        (self.make_directory("forbidden") / "0").touch(mode=0)
        (self.make_directory("mixed") / "0").touch(mode=0)
        self.write_file("mixed/1", "sample")
        healthy = self.make_directory(os.fsdecode(b"caf\xe9,12:30"))
        os.mkfifo(healthy / "pipe")
        names = ["absent", "empty", "links", "forbidden", "mixed"]
        self.write_file("site.ini", b"".join(b"data-dir = %s\r\n" % name.encode() for name in names))
        self.assertEqual(
            [
                line.replace(f"{self.directory}/", "")
                for line in self.run_storage("--config=site.ini", launcher=UNPRIVILEGED)
            ],
            [
                "fail storage.data: the data directory absent does not exist",
                "fail storage.data: the data directory empty is empty or has only empty subdirectories",
                "fail storage.data: the data directory links contains links to missing files",
                "fail storage.data: the data directory forbidden is not readable",
                "warn storage.data: the data directory mixed contains an entry that cannot be read",
            ],
        )
        self.assertEqual(self.run_storage("--data-dir", healthy), [])

    def test_invalid_values_are_usage_errors(self):
        for value, message in {
            "runs/seed=42": "end the name with /",
            "runs/model=7B": "end the name with /",
            "a=x": "not a size",
            "=1G": "no directory",
        }.items():
            self.assertIn(message, self.run_expecting_usage_error("--output-dir", value))
        self.assertIn("is a URL", self.run_expecting_usage_error("--data-dir", "s3://bucket"))

    def test_a_host_with_a_private_directory_is_identified_even_if_it_has_rank_0(self):
        shared = self.make_directory("shared")
        launcher = make_host_launcher(3, f"[ $PMI_RANK != 0 ] || mount -t tmpfs none {shared}")
        self.assertEqual(
            self.run_storage("--output-dir", shared, "--timeout", "4", "--bad-hosts", "bad", launcher=launcher),
            [f"fail storage.output: the output directory {shared} is not the same directory on all hosts"],
        )
        self.assertEqual((self.findings[0]["ranks"], self.read_file("bad").strip()), ([0], "gc1"))
        self.assertEqual(list(shared.iterdir()), [])


class FuseTest(StorageTest):
    def mount_fuse(self, name, faults=None):
        try:
            server = fuse.FuseServer(self.make_directory(name), faults)
        except OSError as error:
            self.skipTest(str(error))
        self.addCleanup(server.close)
        return server

    def test_each_fault_of_a_server_is_named(self):
        for name, faults, expected in (
            ("stale", {fuse.GETATTR: errno.ESTALE}, "^fail .* is on a stale or failing mount"),
            ("quota", {fuse.FLUSH: errno.EDQUOT}, "^fail .* is over its disk quota"),
            ("sync", {fuse.FSYNC: errno.ENOSPC}, "^fail .* is on a full file system"),
            ("corrupt", {fuse.READ: fuse.CORRUPT}, "^fail .* returns other data"),
            ("append", {fuse.UNLINK: errno.EPERM}, "^warn .* does not allow files to be deleted"),
        ):
            with self.subTest(name):
                server = self.mount_fuse(name, faults)
                self.assertRegex("\n".join(self.run_storage("--output-dir", name)), expected + ".*$")
                self.assertEqual(len(server.inodes), name == "append")

    def test_a_server_that_allocates_inodes_on_demand_is_healthy(self):
        self.mount_fuse("network").inode_count = 1_000_000
        self.assertEqual(self.run_storage("--output-dir", "network"), [])

    def test_a_slow_read_ends_the_sample_of_a_data_directory(self):
        server = self.mount_fuse("tiered", {fuse.OPEN: fuse.SLOW})
        for index in range(8):
            server.add_file(b"%d.bin" % index)
        self.assertEqual(self.run_storage("--timeout", "20", "--data-dir", "tiered"), [])

    def test_a_directory_that_responds_after_the_timeout_keeps_no_file(self):
        server = self.mount_fuse("slow", {fuse.FSYNC: fuse.SLOW})
        self.assertIn("does not respond", self.run_storage("--timeout", "3", "--output-dir", "slow")[0])
        self.wait_until(lambda: not server.inodes)

    def test_a_hung_mount_is_a_finding_and_later_stages_run(self):
        self.mount_fuse("hung", {fuse.GETATTR: fuse.HANG, fuse.LOOKUP: fuse.HANG})
        (self.directory / "home/.triton").symlink_to("../hung/triton")
        arguments = ["--only", "devices,collectives", "--timeout", "3", "--data-dir", "hung"]
        lines = self.run_storage(*arguments, launcher=["mpirun.mpich", "-n", "2"])
        self.assertEqual([line.split(":")[0] for line in lines], ["fail storage.data", "warn storage.cache"])
        for finding in self.findings:
            self.assertIn("does not respond", finding["summary"])
            self.assertIn("hung (fuse.sshfs, server:/export)", finding["evidence"][0])
        self.assertRegex(self.output, r"ok +collectives")

    def test_an_interrupted_run_keeps_no_file(self):
        server = self.mount_fuse("hung", {fuse.GETATTR: fuse.HANG})
        output = self.make_directory("runs")
        for signal_number in (signal.SIGINT, signal.SIGKILL):
            command = ["gpucheck", *STORAGE_ONLY, "--output-dir", output, "--data-dir", server.path]
            with subprocess.Popen(
                command, cwd=self.directory, env=ENVIRONMENT, stdout=subprocess.DEVNULL, start_new_session=True
            ) as job:
                self.wait_until(lambda: any(output.iterdir()))
                os.killpg(job.pid, signal_number)
            self.wait_until(lambda: not any(output.iterdir()))

    def wait_until(self, condition):
        deadline = time.monotonic() + 20
        while not condition():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.01)

    def test_hosts_may_share_an_output_directory_but_not_a_compile_cache(self):
        server = self.mount_fuse("network")
        self.variables["TRITON_CACHE_DIR"] = self.variables["HF_HOME"] = str(self.directory / "network")
        self.assertEqual(self.run_storage(), [])
        self.assertEqual(
            self.run_storage("--output-dir", "network=1TiB", launcher=make_host_launcher(2)),
            [f"warn storage.shared-cache: 2 hosts share the Triton cache {self.directory}/network"],
        )
        self.assertIn("its free space is unknown", self.output)
        self.assertEqual(server.inodes, {})
        self.assertEqual(self.run_storage(setup=self.findings[0]["fix"], launcher=make_host_launcher(2)), [])


if __name__ == "__main__":
    run_in_mount_namespace()
