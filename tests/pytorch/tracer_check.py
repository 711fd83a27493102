"""Tests the tracer in the Python that has PyTorch. tracer_test.py runs this file."""

import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from trace_replay import find_fit_error, replay_pass, request_trace

# isort: split
import torch
from job_spec import JobSpec
from model_tracer import trace_model
from reference_steps import (
    SMALL_SIZES,
    compare_with_real_pass,
    compare_with_table_row,
    make_small_request,
    read_table_rows,
)
from training_job import Job

LLAMA = {"architectures": ["LlamaForCausalLM"], **SMALL_SIZES}
VISION_LANGUAGE_MODEL = "Qwen2_5_VLForConditionalGeneration"
REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
class CustomConfig(LlamaConfig):
    model_type = "custom"
class CustomForCausalLM(LlamaForCausalLM):
    config_class = CustomConfig
"""


class TracerTest(unittest.TestCase):
    def trace(self, config, batch_sizes=(2,), **options):
        response = request_trace(config, batch_sizes, **{"seq_len": 128, **options})
        self.assertNotIn("error", response)
        return response

    def measure_peak(self, config, **options):
        return replay_pass(self.trace(config, **options)["passes"][0])[0]

    def test_peak_matches_real_cpu_pass(self):
        self.assertAlmostEqual(compare_with_real_pass("MixtralForCausalLM", batch_size=2), 1, delta=0.01)

    def test_peak_matches_recorded_cuda_steps(self):
        rows = [row for row in read_table_rows() if row["config"] == "llama-narrow.json" and row["padding"] == "on"]
        self.assertGreater(len(rows), 3)
        for row in rows:
            with self.subTest(**row):
                self.assertAlmostEqual(compare_with_table_row(row), 1, delta=0.005)

    def test_loops_expand_to_full_trace(self):
        cases = [
            (LLAMA, {"precision": "bf16-mixed"}),
            (LLAMA, {"checkpointing": True, "lora_rank": 4}),
            ({**make_small_request("MixtralForCausalLM")[0], "output_router_logits": True}, {}),
        ]
        for config, options in cases:
            with self.subTest(config=config["architectures"], **options):
                spec = JobSpec(config, seq_len=64, **options)
                looped, full = (trace_model(spec, [2], skips_blocks=flag)["passes"][0] for flag in (True, False))
                self.assertEqual(replay_pass(looped), replay_pass(full))
                self.assertEqual(("repeat_end",) in looped["events"], config is LLAMA)

    def test_loop_over_images_is_aligned(self):
        config, options = make_small_request(VISION_LANGUAGE_MODEL)
        response = self.trace(config, (2, 3, 4), **options)
        self.assertIsNone(find_fit_error(response))
        unmerged_peak = self.measure_peak(config, batch_sizes=[4], **options)
        self.assertAlmostEqual(replay_pass(response["passes"][2])[0] / unmerged_peak, 1, delta=0.01)
        gradient_count = sum(marker[0] == "gradient" for marker in replay_pass(response["passes"][0])[1])
        self.assertEqual(gradient_count, len(response["parameters"]))  # The vision encoder has run.

    def test_flash_attention_saves_no_mask(self):
        options = {"precision": "bf16", "seq_len": 4096}
        mask_bytes = 2 * 4096**2 * 2 * LLAMA["num_hidden_layers"]
        saved_bytes = self.measure_peak(LLAMA, **options) - self.measure_peak(LLAMA, attention="flash", **options)
        self.assertAlmostEqual(saved_bytes / mask_bytes, 1, delta=0.1)
        softcap_config, _ = make_small_request("Gemma2ForCausalLM")
        self.assertEqual(self.trace(softcap_config, attention="flash", precision="bf16")["attention"], "flash")

    def test_quantized_layers_save_no_weight_copies(self):
        options = {"precision": "bf16-mixed", "lora_rank": 4, "seq_len": 4}
        config = {**LLAMA, "hidden_size": 1024, "intermediate_size": 4096}
        largest_weight_bytes = 1024 * 4096 * 2
        self.assertGreater(self.measure_peak(config, **options), 10 * largest_weight_bytes)
        ratio = self.measure_peak(config, quantize="nf4", **options) / largest_weight_bytes
        self.assertTrue(1 < ratio < 3, ratio)

    def test_int8_layers_keep_their_fp32_input_under_autocast(self):
        options = {"precision": "bf16-mixed", "lora_rank": 4, "lora_targets": ["q_proj"], "checkpointing": True}

        def measure_forward_bytes(quantization):
            markers = replay_pass(self.trace(LLAMA, quantize=quantization, **options)["passes"][0])[1]
            return next(marker[-1] for marker in markers if marker[0] == "forward_end")

        # The inputs of the attention, of the MLP and of down_proj are in fp32, and that of o_proj is in bf16.
        token_bytes = (4 + 4 + 2) * LLAMA["hidden_size"] + 4 * LLAMA["intermediate_size"]
        expected_bytes = 2 * 128 * token_bytes * LLAMA["num_hidden_layers"]
        self.assertEqual(measure_forward_bytes("int8") - measure_forward_bytes("nf4"), expected_bytes)

    def test_fused_loss_has_same_gradients_without_logits(self):
        gradients = []
        for fused_loss in (False, True):
            torch.manual_seed(0)
            job = Job(JobSpec({**LLAMA, "num_hidden_layers": 1}, seq_len=256, fused_loss=fused_loss))
            job.run_forward(job.model, job.make_inputs(2, "cpu"))[0].backward()
            gradients.append(job.model.lm_head.weight.grad)
        # The fused loss also has a target for each sample's last token.
        self.assertLess(float((gradients[0] - gradients[1]).norm() / gradients[0].norm()), 0.1)
        config, options = {**LLAMA, "vocab_size": 8192}, {"seq_len": 2048, "precision": "bf16"}
        saved_bytes = self.measure_peak(config, **options) - self.measure_peak(config, fused_loss=True, **options)
        self.assertGreater(saved_bytes, 2 * (2 * 2048 * 8192 * 4))

    def test_plain_lora_matches_peft(self):
        adapter = {"r": 4, "target_modules": ["q_proj", "down_proj"], "lora_dropout": 0.1}
        with mock.patch.dict(sys.modules, peft=None):
            plain_peak = self.measure_peak(LLAMA, adapter_config=adapter)
            error = request_trace(LLAMA, adapter_config={**adapter, "use_dora": True})["error"]
        self.assertEqual((error["kind"], error["package"]), ("missing_package", "peft"))
        peft_peak = self.measure_peak(LLAMA, adapter_config={**adapter, "rank_pattern": {"q_proj": 4}})
        self.assertAlmostEqual(peft_peak / plain_peak, 1, delta=0.001)

    def test_remote_code_runs_only_if_trusted(self):
        auto_map = {"AutoConfig": "custom.CustomConfig", "AutoModelForCausalLM": "custom.CustomForCausalLM"}
        config = {**LLAMA, "architectures": ["CustomForCausalLM"], "model_type": "custom", "auto_map": auto_map}
        with tempfile.TemporaryDirectory() as directory:
            marker = Path(directory, "imported")
            Path(directory, "custom.py").write_text(f"{REMOTE_CODE}\nopen({str(marker)!r}, 'w').close()\n")
            self.assertEqual(request_trace(config, model_directory=directory)["error"]["kind"], "remote_code")
            self.assertFalse(marker.exists())
            response = self.trace(config, model_directory=directory, trust_remote_code=True)
            self.assertEqual((response["architecture"], marker.exists()), ("CustomForCausalLM", True))

    def test_prequantized_config_is_dequantized(self):
        response = self.trace({**LLAMA, "quantization_config": {"quant_method": "fp8"}})
        self.assertEqual([assumption["id"] for assumption in response["assumptions"]], ["dequantized"])

    def test_errors_have_kind_and_cause(self):
        cases = [
            ({}, {}, "unsupported_model", "model_type"),
            ({"architectures": ["AbsentForCausalLM"]}, {}, "unsupported_model", "AbsentForCausalLM"),
            ({"architectures": "LlamaForCausalLM"}, {}, "invalid_config", "architectures"),
            ({**LLAMA, "num_hidden_layers": 10**9}, {}, "too_large", "num_hidden_layers"),
            ({**LLAMA, "num_key_value_heads": 3}, {}, "trace_failed", "modeling_llama.py"),
            (LLAMA, {"attention": "flash"}, "invalid_option", "16-bit"),
            (LLAMA, {"quantize": "nf4"}, "invalid_option", "LoRA"),
            (LLAMA, {"image_size": 224}, "invalid_option", "--image-size"),
            (LLAMA, {"lora_rank": 4, "lora_targets": ["query"]}, "invalid_option", "q_proj"),
            ({"architectures": ["GPT2LMHeadModel"], "n_layer": 1}, {"seq_len": 1025}, "invalid_option", "1024"),
        ]
        for config, options, expected_kind, expected_text in cases:
            with self.subTest(config=config, **options), mock.patch("traceback.print_exc"):
                error = request_trace(config, **options)["error"]
                self.assertEqual(error["kind"], expected_kind, error)
                self.assertIn(expected_text, error["message"])


if __name__ == "__main__":
    unittest.main()
