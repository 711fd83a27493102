"""The planner of `gpucheck batch --estimate`: its advice must hold when the user follows it."""

import json
import re
import unittest

from support import CommandTest

# The proportions of a 70B model, with a tenth of its layers.
WIDE_LLAMA = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 8,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
}
LARGE_VOCABULARY = {"model_type": "gpt2", "n_layer": 2, "vocab_size": 150000}


class BatchPlansTest(CommandTest):
    def estimate_batch(self, config, *options, status=0, **variables):
        """Returns the report's batch section, and keeps the report and the text as attributes."""
        model = self.write_file("config.json", json.dumps(config))
        arguments = ["batch", "--estimate", "--model", model, "--json", "out.json", *options]
        self.output = self.run_gpucheck(*arguments, status=status, **variables).stdout
        self.report = self.read_report()
        return self.report["batch"]

    def test_each_combination_predicts_its_batch_size_and_fewest_gpus(self):
        base = ["--memory", "16GiB"]
        combinations = self.estimate_batch(WIDE_LLAMA, *base, status=1)["remedies"]
        feasible = [combination for combination in combinations if combination["max_per_gpu"] > 0]
        self.assertFalse(feasible[0]["changes_training"])
        self.assertIn("--quantize nf4", feasible[-1]["options"])
        for combination in feasible:
            with self.subTest(combination["options"]):
                options = combination["options"].split()
                batch = self.estimate_batch(WIDE_LLAMA, *base, *options)
                self.assertEqual(batch["max_per_gpu"], combination["max_per_gpu"])
                options = [*base, *re.sub(r" --ranks \d+", "", combination["options"]).split(), "--max-batch", "1"]
                gpu_count = combination["min_gpus"]
                self.estimate_batch(WIDE_LLAMA, *options, "--ranks", str(gpu_count))
                if gpu_count > 1:
                    self.estimate_batch(WIDE_LLAMA, *options, "--ranks", str(gpu_count - 1), status=1)

    def test_recommendation_survives_fragmentation_after_the_second_step(self):
        # With 24 GiB free on an H200, PyTorch ran out of memory at a batch of 55, which passes a replay of two steps.
        batch = self.estimate_batch({"model_type": "bert"}, "--memory", "24GiB", "--precision", "bf16-mixed")
        self.assertEqual(batch["max_per_gpu"], 64)
        self.assertIn(batch["recommended_per_gpu"], range(50, 55))

    def test_fix_uses_the_available_gpus_and_passes_without_a_warning(self):
        base = ["--memory", "16GiB", "--ranks", "2"]
        self.estimate_batch(WIDE_LLAMA, *base, status=1)
        options = re.match(r"train with (.*?), which fits", self.report["findings"][0]["fix"])[1]
        self.assertNotIn("--ranks", options)
        self.estimate_batch(WIDE_LLAMA, *base, *options.split())
        self.assertEqual(self.report["findings"], [])

    def test_report_gives_the_cause_if_no_gpu_count_suffices(self):
        wide_llama = WIDE_LLAMA | {"num_hidden_layers": 2}
        for config, options, cause, fix in [
            (wide_llama, "--memory 2GiB --seq-len 64", "FSDP gathers entire layers, of up to 858,", "tensor"),
            (wide_llama, "--memory 16GiB --seq-len 200000", "activations need", "smaller inputs"),
            ({"model_type": "resnet"}, "--memory 700MiB", "no transformer layers", "tensor"),
        ]:
            with self.subTest(options):
                self.estimate_batch(config, *options.split(), status=1)
                self.assertRegex(self.output, f"(?s)no GPU count suffices.*{cause}")
                self.assertIn(fix, self.report["findings"][0]["fix"])

    def test_verbose_lists_combinations_for_a_model_that_fits(self):
        self.assertNotIn("remedies", self.estimate_batch(LARGE_VOCABULARY, "--target-gpu", "H100"))
        batch = self.estimate_batch(LARGE_VOCABULARY, "--target-gpu", "H100", "--verbose")
        fused = next(combination for combination in batch["remedies"] if "--fused-loss" in combination["options"])
        self.assertGreater(fused["max_per_gpu"], 4 * batch["max_per_gpu"])

    def test_reasons_for_a_small_recommendation_name_options_that_raise_it(self):
        base = ["--target-gpu", "H100", "--precision", "bf16-mixed"]
        default = self.estimate_batch(LARGE_VOCABULARY, *base)
        self.assertLess(default["recommended_per_gpu"], 0.9 * default["max_per_gpu"])
        self.assertGreater(default["memory"]["logits_bytes"], 0.8 * default["memory"]["activations_bytes"])
        self.assertRegex(self.output, r"(?s)otherwise: --discard-outputs.*in the backward pass.*other activations")
        by_option = self.estimate_batch(LARGE_VOCABULARY, *base, "--discard-outputs", "--expandable-segments")
        self.assertGreater(by_option["recommended_per_gpu"], 0.95 * by_option["max_per_gpu"])
        by_variable = self.estimate_batch(
            LARGE_VOCABULARY, *base, "--discard-outputs", PYTORCH_ALLOC_CONF="expandable_segments:True"
        )
        self.assertEqual(by_variable, by_option)

    def test_smallest_target_gpu_determines_the_result(self):
        batch = self.estimate_batch(LARGE_VOCABULARY, "--target-gpu", "H100,L4")
        self.assertEqual([target["gpu"] for target in batch["targets"]], ["H100", "L4"])
        self.assertEqual(batch["recommended_per_gpu"], batch["targets"][1]["recommended_per_gpu"])
        h100 = self.estimate_batch(LARGE_VOCABULARY, "--target-gpu", "H100")
        self.assertEqual(h100["recommended_per_gpu"], batch["targets"][0]["recommended_per_gpu"])
        self.estimate_batch(LARGE_VOCABULARY, "--target-gpu", "T4,V100-32GB", "--precision", "bf16", status=1)

    def test_spellings_of_other_tools_are_reported_in_the_canonical_form(self):
        options = "--precision bfloat16 --shard zero3 --attention flash_attention_2 --optimizer adamw_8bit"
        batch = self.estimate_batch(LARGE_VOCABULARY, "--memory", "16GiB", "--ranks", "2", *options.split())
        values = [batch["workload"][key] for key in ("precision", "shard", "attention", "optimizer")]
        self.assertEqual(values, ["bf16", "fsdp", "flash", "adamw-8bit"])
        self.assertEqual(batch["engine"], "builtin")

    def test_conflicting_options_are_usage_errors(self):
        for options, expected_text in [
            ("--model gpt2 --quantize nf4", "--lora-rank"),
            ("--model gpt2 --attention flash", "--precision"),
            ("--model bert-base --fused-loss", "causal language model"),
            ("--model gpt2 --fused-loss --lora-rank 4 --lora-targets lm_head", "output embedding"),
            ("--model gpt2 --engine snapshot", "auto, builtin, pytorch"),
        ]:
            with self.subTest(options):
                error = self.run_expecting_usage_error("batch", "--estimate", "--memory", "8GiB", *options.split())
                self.assertIn(expected_text, error)


if __name__ == "__main__":
    unittest.main()
