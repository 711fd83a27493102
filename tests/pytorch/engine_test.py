"""The pytorch engine through the real executable. Each import of PyTorch takes seconds, so only four runs do it."""

import json
import os
import signal
import subprocess
import sys
import time
import unittest
from pathlib import Path

from support import ENVIRONMENT, CommandTest

PYTORCH_PYTHON = os.environ["PYTORCH_PYTHON"]
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 704,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 1000,
    "max_position_embeddings": 128,
}
MIXTRAL = LLAMA | {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "num_local_experts": 4}
REMOTE = {
    "architectures": ["CustomForCausalLM"],
    "model_type": "custom",
    "auto_map": {"AutoConfig": "custom.CustomConfig", "AutoModelForCausalLM": "custom.CustomForCausalLM"},
}
REMOTE_CODE = """
import os
from transformers import LlamaConfig, LlamaForCausalLM

open(os.environ["MARKER_FILE"], "w").close()

class CustomConfig(LlamaConfig):
    model_type = "custom"

class CustomForCausalLM(LlamaForCausalLM):
    config_class = CustomConfig
"""
# Replaces PyTorch. It writes the ids of its process and of a child, and never returns.
HANGING_MODULE = """
import os, subprocess, sys, time
child = subprocess.Popen(["sleep", "600"])
print("waiting with", os.environ["HF_TOKEN"], flush=True, file=sys.stderr)
with open("pids.tmp", "w") as file:
    print(os.getpid(), child.pid, file=file)
os.rename("pids.tmp", "pids")
time.sleep(600)
"""
# Makes a cache miss visible, without the time of an import.
EXIT_ON_REQUEST = "import os\nif 'EXIT_AT_STARTUP' in os.environ:\n    os._exit(7)\n"
TOKEN = "0123456789secretvalue"


def is_running(pid):
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())  # That of a zombie is empty.
    except OSError:
        return False


class EngineTest(CommandTest):
    def setUp(self):
        super().setUp()
        self.variables = {
            "XDG_CACHE_HOME": str(self.directory / "cache"),
            "HF_HOME": str(self.directory / "huggingface"),
            "HF_HUB_CACHE": "",
            "HUGGINGFACE_HUB_CACHE": "",
            "HF_TOKEN": TOKEN,
            "PYTHONPATH": str(self.directory / "modules"),
        }

    def write_nested_file(self, name, content):
        (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        return self.write_file(name, content if isinstance(content, str) else json.dumps(content))

    def make_arguments(self, model, *options):
        return ["batch", "--estimate", "--memory", "8GiB", "--model", model, *options]

    def estimate_batch(self, model, *options, **variables):
        self.run_gpucheck(*self.make_arguments(model, "--json", "out.json", *options), **self.variables | variables)
        return self.read_report()["batch"]

    def get_usage_error(self, model, *options, **variables):
        return self.run_expecting_usage_error(*self.make_arguments(model, *options), **self.variables | variables)

    def wait_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.01)


class RealPytorchTest(EngineTest):
    def test_engines_agree_and_the_trace_is_cached(self):
        model = self.write_nested_file("llama/config.json", LLAMA)
        self.write_nested_file("modules/sitecustomize.py", EXIT_ON_REQUEST)
        for name in ("json", "torch", "transformers", "runpy"):
            self.write_file(f"{name}.py", "raise SystemExit('imported from the working directory')")
        options = ["--engine", "pytorch", "--program", PYTORCH_PYTHON]
        builtin, traced = self.estimate_batch(model), self.estimate_batch(model, *options)
        self.assertEqual((builtin["engine"], traced["engine"]), ("builtin", "pytorch"))
        self.assertEqual(traced["parameters"], builtin["parameters"])
        self.assertAlmostEqual(traced["max_per_gpu"] / builtin["max_per_gpu"], 1, delta=0.02)

        for change in (["--memory", "20GiB"], ["--global-batch", "4096"], ["--ranks", "8", "--shard", "fsdp"]):
            with self.subTest(change):
                cached = self.estimate_batch(model, *options, *change, EXIT_AT_STARTUP="1")
                expected = self.estimate_batch(model, *change)
                self.assertAlmostEqual(cached["max_per_gpu"] / expected["max_per_gpu"], 1, delta=0.02)

        def assert_cache_miss(*change, model=model):
            error = self.get_usage_error(model, *options, *change, EXIT_AT_STARTUP="1")
            self.assertIn("exited with status 7", error)

        for change in (["--seq-len", "64"], ["--checkpointing"], ["--packed"], ["--trust-remote-code"]):
            assert_cache_miss(*change)
        assert_cache_miss(model=self.write_nested_file("wider.json", LLAMA | {"vocab_size": 1001}))
        self.write_nested_file("modules/new_package-1.0.dist-info/METADATA", "")
        assert_cache_miss()

    def test_engines_agree_on_the_key_value_cache_and_on_checkpointed_adapters(self):
        model = self.write_nested_file("llama/config.json", LLAMA | {"num_key_value_heads": 8})
        options = ["--program", PYTORCH_PYTHON, "--batch-size", "32", "--precision", "bf16-mixed"]
        for spec in ([], ["--checkpointing", "--lora-rank", "8"]):
            with self.subTest(spec):
                builtin, traced = (
                    self.estimate_batch(model, *options, *spec, "--engine", engine)["peak_tensor_bytes"]
                    for engine in ("builtin", "pytorch")
                )
                self.assertAlmostEqual(traced / builtin, 1, delta=0.01)

    def test_builtin_engine_promotes_cached_values_unless_transformers_is_recent(self):
        model = self.write_nested_file("llama/config.json", LLAMA)

        def estimate_peak(program, **variables):
            options = ["--program", program, "--batch-size", "32", "--precision", "bf16-mixed"]
            return self.estimate_batch(model, *options, **variables)["peak_tensor_bytes"]

        promoted_bytes = estimate_peak("none")
        versions = {"4.56.2": True, "5.9.0": True, "5.23.0": True, "5.24.0.dev0": True, "5.24.0": False, "6.0.0": False}
        for version, is_promoted in {**versions, "source-tree": True}.items():
            with self.subTest(version):
                self.write_nested_file(f"{version}/transformers/__init__.py", "")
                if version in versions:
                    self.write_nested_file(f"{version}/transformers-{version}.dist-info/METADATA", "")
                peak_bytes = estimate_peak(PYTORCH_PYTHON, PYTHONPATH=str(self.directory / version))
                (self.assertEqual if is_promoted else self.assertLess)(peak_bytes, promoted_bytes)

    def test_mixture_of_experts_with_an_adapter_that_requires_peft(self):
        self.write_nested_file("mixtral/config.json", MIXTRAL)
        adapter = {"base_model_name_or_path": "mixtral", "target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}
        self.write_nested_file("adapter/adapter_config.json", adapter)
        unwritable_cache = str(self.directory / self.write_file("file", ""))
        batch = self.estimate_batch("adapter", "--program", PYTORCH_PYTHON, XDG_CACHE_HOME=unwritable_cache)
        self.assertEqual(batch["engine"], "pytorch")
        layer_parameters = 2 * 256 * (256 + 64) + 4 * (3 * 704 * 256 + 256) + 2 * 256
        self.assertEqual(batch["parameters"], 8 * layer_parameters + 2 * 1000 * 256 + 256)
        trained_parameters = 8 * 2 * 8 * 256 + 1000 * 256
        self.assertEqual(batch["memory"]["optimizer_bytes"], 2 * 4 * trained_parameters)
        self.assertTrue(any("routed evenly" in assumption for assumption in batch["assumptions"]))

    def test_remote_code_runs_only_when_trusted_and_is_not_cached(self):
        self.write_nested_file("custom/config.json", LLAMA | REMOTE)
        self.write_nested_file("custom/custom.py", REMOTE_CODE)
        marker = self.directory / "marker"
        self.variables["MARKER_FILE"] = str(marker)
        self.assertIn("--trust-remote-code", self.get_usage_error("custom", "--program", PYTORCH_PYTHON))
        self.assertFalse(marker.exists())
        batch = self.estimate_batch("custom", "--program", PYTORCH_PYTHON, "--trust-remote-code")
        self.assertEqual(batch["workload"]["architecture"], "CustomForCausalLM")
        self.assertTrue(marker.exists())
        self.assertFalse((self.directory / "cache/gpucheck").exists())


class TracerFailureTest(EngineTest):
    def setUp(self):
        super().setUp()
        self.model = self.write_nested_file("mixtral.json", MIXTRAL)

    def assert_tracer_processes_exit(self):
        self.wait_until(lambda: not any(map(is_running, self.read_file("pids").split())))

    def test_hang_ends_at_the_timeout(self):
        self.write_nested_file("modules/torch.py", HANGING_MODULE)
        error = self.get_usage_error(self.model, "--program", sys.executable, "--timeout", "3s")
        self.assertRegex(error, r"did not finish within 3.* s .*--timeout.*waiting with \*\*\*")
        self.assert_tracer_processes_exit()

    def test_no_process_outlives_a_signal(self):
        self.write_nested_file("modules/torch.py", HANGING_MODULE)
        command = self.make_command(*self.make_arguments(self.model, "--program", sys.executable))
        for signal_number in (signal.SIGTERM, signal.SIGKILL):
            with subprocess.Popen(command, cwd=self.directory, env=ENVIRONMENT | self.variables) as gpucheck:
                try:
                    self.wait_until((self.directory / "pids").exists)
                finally:
                    gpucheck.send_signal(signal_number)
            self.assert_tracer_processes_exit()
            (self.directory / "pids").unlink()

    def test_errors_say_what_to_install(self):
        self.assertIn("pip install torch transformers", self.get_usage_error(self.model))
        self.assertIn("is not a Python interpreter", self.get_usage_error(self.model, "--program", "/bin/true"))
        self.write_nested_file("modules/torch.py", "__version__ = '99.0'")
        self.write_nested_file("modules/transformers.py", "import absent_module")
        error = self.get_usage_error(self.model, "--program", sys.executable)
        self.assertIn(f"{sys.executable} -m pip install transformers", error)

    def test_crash_is_reported_and_the_tracer_sees_no_gpu(self):
        module = "import os\nos.write(2, repr(os.environ['CUDA_VISIBLE_DEVICES']).encode())\nos.kill(os.getpid(), 9)"
        self.write_nested_file("modules/torch.py", module)
        error = self.get_usage_error(self.model, "--program", sys.executable, CUDA_VISIBLE_DEVICES="0")
        self.assertRegex(error, "was killed by signal 9 .*its last output: ''$")

    def test_main_job_skips_only_the_batch_stage_and_traces_on_one_rank(self):
        self.write_nested_file("modules/torch.py", "open('starts', 'a').write('x')\nraise ImportError('broken')")
        options = ["--device", "cpu", "--program", sys.executable, "--model", self.model, "--json", "out.json"]
        job = ["mpirun", "-n", "2", "gpucheck", "--skip", "libraries", *options]
        subprocess.run(job, cwd=self.directory, env=ENVIRONMENT | self.variables, capture_output=True, check=True)
        stages = {stage["name"]: stage for stage in self.read_report()["stages"]}
        self.assertEqual((stages["collectives"]["status"], stages["batch"]["status"]), ("pass", "skip"))
        self.assertIn("cannot import torch: broken", stages["batch"]["summary"])
        self.assertEqual(self.read_file("starts"), "x")
        self.assertIn("broken", self.run_gpucheck("batch", *options, status=2, **self.variables).stderr)
        self.run_gpucheck("--only", "batch", *options, **self.variables)
        stage = self.read_report()["stages"][-1]
        self.assertEqual((stage["status"], stage["summary"]), ("skip", stages["batch"]["summary"]))

    def test_malformed_config_is_a_usage_error_without_python(self):
        for config, cause in (
            (LLAMA | {"hidden_size": -1}, '"hidden_size" is -1'),
            (MIXTRAL | {"architectures": 1}, '"architectures" is 1'),
            ({}, 'neither "architectures" nor "model_type"'),
        ):
            self.assertIn(cause, self.get_usage_error(self.write_nested_file("bad.json", config)))
        self.assertIn("is not supported", self.get_usage_error(self.model, "--engine", "builtin"))
        self.assertIn("require --lora-rank", self.get_usage_error(self.model, "--lora-targets", "q_proj"))


class ModelLocationTest(EngineTest):
    def write_hub_model(self, cache, config, revision="main", commit="a" * 40):
        self.write_nested_file(f"{cache}/models--owner--name/refs/{revision}", commit)
        self.write_nested_file(f"{cache}/models--owner--name/snapshots/{commit}/config.json", config)

    def test_hub_id_follows_the_precedence_of_the_cache_variables(self):
        self.variables |= {"HF_HOME": "", "XDG_CACHE_HOME": "", "HOME": str(self.directory)}
        self.assertIn("hf download owner/name", self.get_usage_error("owner/name"))
        for seq_len, (variable, value, cache) in enumerate(
            (
                ("HOME", str(self.directory), ".cache/huggingface/hub"),
                ("XDG_CACHE_HOME", str(self.directory / "xdg"), "xdg/huggingface/hub"),
                ("HF_HOME", "~/home", "home/hub"),
                ("HUGGINGFACE_HUB_CACHE", "legacy", "legacy"),
                ("HF_HUB_CACHE", "hub", "hub"),
            ),
            start=100,
        ):
            self.variables[variable] = value
            self.write_hub_model(cache, LLAMA | {"max_position_embeddings": seq_len})
            self.assertEqual(self.estimate_batch("owner/name")["workload"]["seq_len"], seq_len, variable)

    def test_adapter_equals_its_base_model_with_lora_options(self):
        self.write_hub_model("huggingface/hub", LLAMA | {"num_hidden_layers": 1})
        self.write_hub_model("huggingface/hub", LLAMA, revision="v2", commit="b" * 40)
        adapter = {"base_model_name_or_path": "owner/name", "revision": "v2", "peft_type": "LORA", "bias": "none"}
        adapter |= {"r": 32, "target_modules": ["q_proj", "up_proj"], "lora_dropout": 0.1, "use_dora": False}
        self.write_nested_file("adapter/adapter_config.json", adapter)
        base = [self.write_nested_file("base.json", LLAMA), "--lora-targets", "q_proj,up_proj", "--lora-dropout", "0.1"]
        for override, rank in (([], "32"), (["--lora-rank", "4"], "4")):
            expected = self.estimate_batch(*base, "--lora-rank", rank)
            self.assertEqual(self.estimate_batch("adapter", *override)["memory"], expected["memory"])

    def test_explicit_default_values_override_the_adapter(self):
        base = self.write_nested_file("base.json", LLAMA)
        adapter = {"base_model_name_or_path": base, "r": 4, "target_modules": ["q_proj"], "lora_dropout": 0.1}
        self.write_nested_file("adapter/adapter_config.json", adapter)
        overridden = self.estimate_batch("adapter", "--lora-targets", "all-linear", "--lora-dropout", "0")
        expected = self.estimate_batch(base, "--lora-rank", "4")
        self.assertEqual(overridden["memory"], expected["memory"])
        self.assertEqual(overridden["assumptions"], expected["assumptions"])

    def test_adapter_errors_name_the_cause(self):
        base = {"base_model_name_or_path": self.write_nested_file("base.json", LLAMA), "target_modules": ["q_proj"]}
        for adapter, cause in (
            ({}, "base_model_name_or_path"),
            ([], "not a JSON object"),
            (base | {"base_model_name_or_path": "owner/absent"}, "hf download owner/absent"),
            (base | {"r": 0}, '"r" is 0'),
            (base | {"peft_type": "IA3"}, "only LORA"),
            (base | {"use_dora": True}, "the pytorch engine requires"),
            (base | {"target_modules": ".*_proj"}, "the pytorch engine requires"),
            (base | {"target_modules": ["embed_tokens"]}, "the pytorch engine requires"),
        ):
            self.write_nested_file("adapter/adapter_config.json", adapter)
            self.assertIn(cause, self.get_usage_error("adapter"))


if __name__ == "__main__":
    unittest.main()
