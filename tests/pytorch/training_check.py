"""Real PyTorch on two ranks, with each option and with faults. scripts/test-pytorch-training runs this file."""

import math
import re
import unittest

from training_support import CONFIG, TrainingTest


class OptionsTest(TrainingTest):
    def test_options_are_confirmed(self):
        experts = {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "num_key_value_heads": 2}
        for config, options in [
            (CONFIG | {"tie_word_embeddings": True}, "--shard fsdp --precision bf16-mixed --checkpointing"),
            (CONFIG, "--shard fsdp --lora-rank 4 --fused-loss --optimizer adamw-fused"),
            (CONFIG, "--shard zero1 --optimizer sgd --global-batch 64"),
            (CONFIG | experts, "--lora-rank 4 --checkpointing --precision bf16"),
        ]:
            with self.subTest(options):
                self.assert_confirmed(self.run_batch("--max-batch", "8", *options.split(), config=config)[0])

    def test_config_with_infinity_is_confirmed(self):
        config = CONFIG | {"architectures": ["Mamba2ForCausalLM"], "model_type": "mamba2"}
        config |= {"num_heads": 2, "n_groups": 1, "state_size": 4, "chunk_size": 8, "time_step_limit": [0.0, math.inf]}
        self.assert_confirmed(self.run_batch("--max-batch", "2", "--no-kv-cache", config=config)[0])

    def test_memory_limit_is_respected(self):
        report, _ = self.run_batch()
        self.assert_confirmed(report)
        self.assertEqual(len(report["batch"]["trials"]), 1)  # The recommendation includes the kept outputs.
        self.assertLessEqual(report["batch"]["confirmation"]["peak_allocated_bytes"], 16 << 20)

    def test_simulated_gpus_give_estimate(self):
        report, output = self.run_batch("--max-batch", "8", scenario={"gpus": 2})
        self.assertTrue(report["batch"]["estimate"])
        self.assertNotIn("confirmation", report["batch"])
        self.assertRegex(output, "PyTorch .* was built without CUDA")


class FaultTest(TrainingTest):
    def test_out_of_memory_in_backward_pass_lowers_batch_size(self):
        report, output = self.run_batch("--max-batch", "8", INJECTED_FAULT="out-of-memory", INJECTED_MAX_BATCH="7")
        self.assert_confirmed(report)
        self.assertEqual(report["batch"]["trials"], [{"batch": 8, "fits": False}, {"batch": 7, "fits": True}])
        self.assertIn("out of memory at a batch of 8 on rank 1\n", output)

    def test_slow_import_is_not_a_hang(self):
        report, output = self.run_batch("--max-batch", "2", "--timeout", "15s", INJECTED_IMPORT_SECONDS="17")
        self.assert_confirmed(report)
        # The leader prints a progress line every 10 s. Its elapsed time spans all polls of the trial.
        elapsed_seconds = re.findall(r"importing PyTorch and transformers \((\d+) s\)", output)
        self.assertGreaterEqual(max(map(int, elapsed_seconds)), 5, output)

    def test_failure_names_rank(self):
        token = "not-a-real-token-1234"
        for fault, expected_text in [
            ("SIGSEGV", "crashed while running PyTorch's backward pass"),
            ("hang", "a hang while running PyTorch's backward pass"),
            ("SIGSTOP", "a hang while running PyTorch's backward pass"),
            ("exception", "ValueError: injected, with ***"),
        ]:
            with self.subTest(fault):
                # The first case has the default timeout for tracing, and the others read its cached trace.
                options = ["--max-batch", "8", *(["--timeout", "10s"] if "hang" in expected_text else [])]
                report, output = self.run_batch(*options, status=1, INJECTED_FAULT=fault, HF_TOKEN=token)
                failures = [finding for finding in report["findings"] if finding["severity"] == "fail"]
                self.assertEqual([(f["check"], f["ranks"]) for f in failures], [("batch.training", [1])])
                self.assertIn(expected_text, output)


if __name__ == "__main__":
    unittest.main()
