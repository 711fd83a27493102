"""Real PyTorch confirms the recommended batch size. scripts/test-pytorch-training covers faults and other options."""

import json
import unittest

from training_support import SEQ_LEN, TrainingTest


class ConfirmationTest(TrainingTest):
    def test_two_ranks_train_recommended_batch(self):
        report, output = self.run_batch("--max-batch", "8", "--discard-outputs")
        self.assert_confirmed(report)
        confirmation = report["batch"]["confirmation"]
        self.assertEqual(confirmation["batch"], 8)
        self.assertAlmostEqual(confirmation["tokens_per_second"] / confirmation["samples_per_second"], SEQ_LEN)
        # This total includes DDP's buckets, but not the outputs that a loop keeps.
        planned_bytes = report["batch"]["memory"]["total_bytes"]
        self.assertAlmostEqual(confirmation["peak_allocated_bytes"] / planned_bytes, 1, delta=0.03)
        self.assertRegex(output, r"[\d,]+ tokens/s, .* peak memory [\d.]+ MiB")
        # Gloo's own socket is the only listener of each rank.
        listeners = [json.loads(path.read_text()) for path in self.directory.glob("listeners-*.json")]
        self.assertEqual(listeners, [["127.0.0.1"]] * 2)


if __name__ == "__main__":
    unittest.main()
