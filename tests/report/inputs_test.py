"""Logs, saved reports and model configs: compression, encodings, pipes and limits."""

import gzip
import json
import os
import pickle
import random
import subprocess
import unittest

from support import ENVIRONMENT, SOURCE, CommandTest, make_report

HEALTHY_LOG = "".join(f"step {step} loss {1 / step:.6f}\n" for step in range(1, 40_000)).encode()
ERROR_LINE = b"[rank3]: RuntimeError: CUDA error: invalid device ordinal\n"
COMPRESSORS = ["gzip -1", "bzip2 -1", "xz -0", "xz -0 --format=lzma", "zstd", "pzstd", "lz4 -B4", "gzip -1 | gzip -1"]
MODEL_CONFIG = {"model_type": "gpt2", "n_embd": 8, "n_head": 1, "n_layer": 1, "n_positions": 8}
ESTIMATE = ["batch", "--estimate", "--memory", "1G", "--print", "batch.max_per_gpu", "--model"]


def compress_data(command, data):
    return subprocess.run(command, shell=True, input=data, capture_output=True, check=True).stdout


class LogsTest(CommandTest):
    def run_explain(self, *contents, status):
        paths = [self.write_file(f"{index}.log", content) for index, content in enumerate(contents)]
        self.run_gpucheck("explain", *paths, "--json", "out.json", status=status)
        return [(finding["check"], finding["cause"]) for finding in self.read_report()["findings"]]

    def test_a_compressed_log_is_read_to_its_end(self):
        for command in COMPRESSORS:
            with self.subTest(command):
                findings = self.run_explain(compress_data(command, HEALTHY_LOG + ERROR_LINE), status=1)
                self.assertEqual(findings, [("explain.root-cause", "gpu-binding")])
                self.assertEqual(self.run_explain(compress_data(command, b"step 1\n"), status=0), [])

    def test_an_infinite_stream_without_text_is_rejected(self):
        self.assertIn("no text in its first 16 MiB", self.run_gpucheck("explain", "/dev/zero", status=2).stderr)

    def test_a_truncated_log_produces_a_warning(self):
        for command in COMPRESSORS:
            with self.subTest(command):
                data = compress_data(command, HEALTHY_LOG)
                findings = self.run_explain(data[: len(data) * 9 // 10], status=0)
                self.assertEqual(findings, [("explain.truncated", "unknown")])
                self.assertIn(
                    "cannot read", self.run_expecting_usage_error("explain", self.write_file("log", data[:20]))
                )

    def test_the_last_line_of_a_truncated_gzip_file_is_read(self):
        findings = self.run_explain(gzip.compress(HEALTHY_LOG + ERROR_LINE, 1)[:-6], status=1)
        self.assertEqual([check for check, _ in findings], ["explain.root-cause", "explain.truncated"])

    def test_input_that_is_empty_or_not_text_is_rejected(self):
        generator = random.Random(14)
        flight_recorder = {"version": "2.4", "entries": [{"profiling_name": "nccl:all_reduce", "state": "started"}]}
        corrupt = bytearray(gzip.compress(HEALTHY_LOG, 1))
        corrupt[-8] ^= 1
        for content, reason in [
            (b"", "is empty"),
            (b"\n \r\n" + bytes(5000), "is empty"),
            (gzip.compress(b""), "is empty"),
            (corrupt, "corrupt"),
            (pickle.dumps(flight_recorder, 2), "pickle"),
            (gzip.compress(pickle.dumps(flight_recorder)), "pickle"),
            *((generator.randbytes(size), "binary data") for size in (100, 1000, 1_000_000)),
        ]:
            with self.subTest(content[:20]):
                self.assertIn(reason, self.run_expecting_usage_error("explain", self.write_file("log", bytes(content))))
        self.assertIn("stdin is empty", self.run_expecting_usage_error("explain", "-"))

    def test_text_with_binary_bytes_or_with_an_empty_log_is_read(self):
        for contents in (
            [b"", ERROR_LINE],
            [bytes(300_000) + ERROR_LINE],
            [b"\x01\0\0\0\0\0\0\x1a" + ERROR_LINE],
            [("step 1\n" + ERROR_LINE.decode()).encode("utf-16")],
            ["训练开始\n".encode("gbk") * 50 + ERROR_LINE],
        ):
            self.assertEqual(self.run_explain(*contents, status=1), [("explain.root-cause", "gpu-binding")])


class JsonInputsTest(CommandTest):
    def run_shell(self, script):
        return subprocess.run(
            ["bash", "-c", script], cwd=self.directory, env=ENVIRONMENT, capture_output=True, text=True, timeout=120
        )

    def test_a_baseline_can_be_a_pipe(self):
        self.write_file("gpus.json", json.dumps({"gpus": 2, "faults": [{"kind": "slow-memory", "factor": 0.85}]}))
        os.symlink(SOURCE / "tests/report/saved/0.1.0-pass.json", self.directory / "b.json")
        job = "gpucheck --only compute --json - --baseline"
        for script in (
            f"gpusim gpus.json -- bash -c '{job} <(cat b.json)'",
            f"cat b.json | gpusim gpus.json -- {job} -",
            f"gpusim gpus.json -- mpirun.openmpi -n 2 {job} - <b.json",
        ):
            result = self.run_shell(script)
            self.assertEqual(result.returncode, 0, result.stderr)
            self.assertIn("baseline", json.loads(result.stdout)["findings"][0]["summary"])

    def test_a_model_config_in_a_pipe_is_read_once_or_rejected(self):
        expected = self.run_gpucheck(*ESTIMATE, self.write_file("config.json", json.dumps(MODEL_CONFIG))).stdout
        self.assertEqual(self.run_shell(f"gpucheck {' '.join(ESTIMATE)} <(cat config.json)").stdout, expected)
        for source in ("<(cat config.json)", "/dev/stdin <config.json"):
            result = self.run_shell(f"gpucheck batch --device cpu --memory 64M --model {source}")
            self.assertEqual(result.returncode, 2, result.stdout)
            self.assertIn("must be a regular file", result.stderr)

    def test_a_config_is_read_as_python_reads_it(self):
        expected = self.run_gpucheck(*ESTIMATE, self.write_file("config.json", json.dumps(MODEL_CONFIG))).stdout
        unused = {"limit": [0.0, float("inf"), -float("inf"), float("nan")], 'say "NaN"\\': "Infinity"}
        for text in (json.dumps(unused | MODEL_CONFIG), '{"n_embd": 64, ' + json.dumps(MODEL_CONFIG)[1:]):
            self.assertEqual(self.run_gpucheck(*ESTIMATE, self.write_file("config.json", text)).stdout, expected)
        self.write_file("config.json", json.dumps(MODEL_CONFIG | {"n_embd": float("nan")}))
        self.assertIn('"n_embd" is "NaN"', self.run_expecting_usage_error(*ESTIMATE, "config.json"))

    def test_every_json_input_has_the_same_limits(self):
        self.write_file("deep.json", '{"a": ' + "[" * 200_000 + "]" * 200_000 + ', "b": 1, "c": 2}')
        self.write_file("wide.json", json.dumps(MODEL_CONFIG).encode("utf-16"))
        os.truncate(self.directory / self.write_file("huge.json", "{"), 2**30)
        for arguments in (["report"], ["--device", "cpu", "--baseline"], ESTIMATE):
            for path, reason in (
                ("deep.json", "nested deeper than 64"),
                ("wide.json", "UTF-16"),
                ("huge.json", "larger than"),
                ("/dev/zero", "NUL bytes"),
            ):
                self.assertIn(reason, self.run_expecting_usage_error(*arguments, path))

    @unittest.skipIf("ASAN_OPTIONS" in os.environ, "AddressSanitizer cannot start under a memory limit")
    def test_endless_text_is_rejected_in_bounded_memory(self):
        self.assertIn("is not JSON", self.run_shell("ulimit -d 200000; yes | gpucheck report -").stderr)

    def test_many_keys_do_not_take_quadratic_time(self):
        """A quadratic reader needs minutes of CPU time for these, and a linear one about a second."""
        keys = {f"key{index}": index for index in range(100_000)}
        report = make_report() | keys | {"section": keys}
        self.write_file("in.json", json.dumps(report))
        self.write_file("config.json", json.dumps(MODEL_CONFIG | {"unused": [{}] * 500_000}))
        self.write_file("site.ini", "print = a" + "\u00a0" * 500_000 + "b\n[report]\nprint = verdict\n")
        for command in (
            "gpucheck report in.json --config site.ini --json out.json --html out.html --junit out.xml",
            f"gpucheck {' '.join(ESTIMATE)} config.json",
        ):
            result = self.run_shell(f"ulimit -t 40; {command}")
            self.assertEqual(result.returncode, 0, result.stderr)
        self.assertEqual(json.loads(self.read_file("out.json")), report)


if __name__ == "__main__":
    unittest.main()
