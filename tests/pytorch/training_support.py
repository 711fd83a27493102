"""Runs the batch stage with real PyTorch on two CPU ranks."""

import json
import os
from pathlib import Path

from support import CommandTest

SEQ_LEN = 32
CONFIG = {
    "architectures": ["Phi3ForCausalLM"],
    "model_type": "phi3",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 1024,
    "pad_token_id": 0,
    "eos_token_id": 2,
}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


class TrainingTest(CommandTest):
    def make_command(self, *arguments, scenario=None):
        return self.prepend_simulator(["mpirun.openmpi", "-n", "2", "gpucheck", *arguments], scenario)

    def run_batch(self, *options, config=CONFIG, scenario=None, **expectations):
        """Returns the report and the terminal output, after checking that no training process remains."""
        result = self.run_gpucheck(
            "batch",
            *(["--device", "cpu", "--memory", "16MiB"] if scenario is None else []),
            *["--model", self.write_file("config.json", json.dumps(config)), "--seq-len", str(SEQ_LEN)],
            *["--program", os.environ["PYTORCH_PYTHON"], "--json", "out.json", *options],
            scenario=scenario,
            PYTHONPATH=str(Path(__file__).parent / "fault_injection"),
            PYTHONDONTWRITEBYTECODE="1",
            XDG_CACHE_HOME=str(self.directory / "cache"),
            **expectations,
        )
        pids = [path.stem.removeprefix("listeners-") for path in self.directory.glob("listeners-*.json")]
        self.assertEqual(list(filter(is_running, pids)), [])
        return self.read_report(), result.stdout + result.stderr

    def assert_confirmed(self, report):
        section = report["batch"]
        self.assertFalse(section["estimate"], report["stages"][-1]["lines"])
        self.assertEqual(section["confirmation"]["batch"], section["recommended_per_gpu"])
        self.assertEqual(section["trials"][-1], {"batch": section["recommended_per_gpu"], "fits": True})
