"""`gpucheck batch -- COMMAND` on simulated GPUs, for a script that allocates through the fake allocator."""

import dataclasses
import json
import sys
import unittest
from pathlib import Path

from support import CommandTest

FAKE_ALLOCATOR = Path(__file__).with_name("fake_allocator")
sys.path.insert(0, str(FAKE_ALLOCATOR))
from fake_training import Job, MiB, can_train, find_true_limit  # noqa: E402

MEMORY = 2048 * MiB
OVERHEAD_BYTES = 34 * MiB  # The simulator's context, and the script's smallest allocation outside the allocator.
# Starts two ranks, as a launcher does. The barrier in fake_training.py takes the place of a collective.
TWO_RANKS = 'cd "$0"; export WORLD_SIZE=2; for rank in 0 1; do RANK=$rank LOCAL_RANK=$rank "$@" & done; wait'


class RecordedSearchTest(CommandTest):
    def search_batch(self, job, *options, launcher=(), status=0):
        script = [sys.executable, "-B", str(FAKE_ALLOCATOR / "fake_training.py")]
        command = [*launcher, *script, "{batch}", json.dumps(dataclasses.asdict(job))]
        options = options if "--until-exit" in options else ("--until=^trained", *options)
        scenario = {"gpus": 2, "memory": f"{MEMORY // MiB}MiB"}
        self.run_gpucheck("batch", *options, "--json=out.json", "--", *command, scenario=scenario, status=status)
        report = self.read_report()
        # The script stops right after its last step, so on a busy host its memory can still seem to increase.
        self.checks = [entry["check"] for entry in report["findings"] if entry["check"] != "batch.still-growing"]
        self.trials = [(trial["batch"], trial["fits"]) for trial in report["batch"]["trials"]]
        return report["batch"]

    def assert_predicted(self, result, job):
        capacity = MEMORY - OVERHEAD_BYTES - job.external_bytes - job.late_bytes
        self.assertLessEqual(len(self.trials), 4, self.trials)
        self.assertIn((result["max_per_gpu"], True), self.trials)
        self.assertIn((result["recommended_per_gpu"], True), self.trials)
        self.assertTrue(can_train(job, result["recommended_per_gpu"], capacity))
        self.assertGreaterEqual(result["recommended_per_gpu"], 0.92 * find_true_limit(job, capacity), self.trials)
        self.assertEqual((result["engine"], self.checks), ("command", []))

    def assert_exact_boundary(self, result):
        self.assertLessEqual({(result["max_per_gpu"], True), (result["max_per_gpu"] + 1, False)}, set(self.trials))

    def test_needs_at_most_four_launches(self):
        for job in [
            Job(retries_workspace=True),
            Job(external_bytes=600 * MiB, gather_bytes=64 * MiB, min_workspace_batch=3),
            Job(token_count=8, pair_bytes=100),
            Job(width=1024, layer_count=8, token_count=16),  # The optimizer step is the peak of a small batch.
        ]:
            with self.subTest(job):
                self.assert_predicted(self.search_batch(job), job)
                self.assertEqual(self.trials[:2], [(2, True), (4, True)])

    def test_small_limits_are_exact(self):
        for token_count in (2000, 3500, 7000, 12000):
            with self.subTest(token_count=token_count):
                job = Job(token_count=token_count)
                result = self.search_batch(job)
                self.assert_predicted(result, job)
                self.assert_exact_boundary(result)

    def test_script_that_exits_saves_its_history(self):
        self.assert_predicted(self.search_batch(Job(exit_mode="exit"), "--until-exit"), Job())

    def test_fullest_rank_limits_the_batch(self):
        job = Job(rank_token_count=64, barrier_directory=".")
        result = self.search_batch(job, launcher=["sh", "-c", TWO_RANKS, "{scratch}"])
        self.assert_predicted(result, Job(token_count=192))

    def test_batch_options(self):
        result = self.search_batch(Job(), "--global-batch=512")
        self.assertEqual((result["recommended_per_gpu"], len(self.trials), self.trials[-1]), (128, 4, (128, True)))
        result = self.search_batch(Job(), "--max-batch=50", "--batch-step=8")
        self.assertEqual((result["recommended_per_gpu"], self.trials), (48, [(8, True), (16, True), (48, True)]))
        result = self.search_batch(Job(), "--memory=1GiB")
        self.assertLessEqual(len(self.trials), 4, self.trials)
        self.assertTrue(0.85 * 2**30 < max(trial["peak_bytes"] for trial in result["trials"] if trial["fits"]) <= 2**30)

    def test_trial_overrules_a_prediction_that_is_slightly_too_high(self):
        job = Job(late_bytes=80 * MiB)
        result = self.search_batch(job)
        self.assert_predicted(result, job)
        self.assertEqual(self.trials[2], (result["predicted_max_per_gpu"], False))

    def test_trial_overrules_a_prediction_that_is_far_too_high(self):
        result = self.search_batch(Job(late_bytes=1000 * MiB))
        self.assert_exact_boundary(result)
        self.assertLess(result["max_per_gpu"], 0.6 * result["predicted_max_per_gpu"])

    def test_trial_overrules_a_prediction_that_is_too_low(self):
        self.assertEqual(self.search_batch(Job(max_chunk=20), "--max-batch=1000")["max_per_gpu"], 1000)

    def test_silently_caught_out_of_memory_error_does_not_confirm_the_limit(self):
        for job in [
            Job(late_bytes=80 * MiB, ignores_out_of_memory=True),
            Job(late_bytes=1000 * MiB, token_count=2000, ignores_out_of_memory=True),
            Job(token_count=12000, ignores_out_of_memory=True),  # Only a batch of 1 fits.
        ]:
            with self.subTest(job):
                result = self.search_batch(job, "--max-batch=1000")
                capacity = MEMORY - OVERHEAD_BYTES - job.late_bytes * (result["max_per_gpu"] > 4)
                self.assertTrue(can_train(job, result["max_per_gpu"], capacity), self.trials)

    def test_command_that_fails_with_the_agent_runs_without_it(self):
        command = ["sh", "-c", 'case "$PYTHONPATH" in *agent-*) exit 1; esac', "{batch}"]
        for options in ([], ["--min-batch=2"]):
            options += ["--until-exit", "--max-batch=4", "--json=out.json"]
            self.run_gpucheck("batch", *options, "--", *command, scenario={"gpus": 1})
            self.assertEqual(self.read_report()["batch"]["max_per_gpu"], 4)

    def test_falls_back_to_trials_and_reuses_those_made(self):
        for job, options in [
            (Job(token_count=1024, token_counts={"2": 700}), []),
            (Job(token_count=1024, exit_mode="exit_immediately"), ["--until-exit"]),
        ]:
            with self.subTest(job):
                result = self.search_batch(job, *options)
                self.assert_exact_boundary(result)
                self.assertNotIn("predicted_max_per_gpu", result)
                self.assertEqual(len(set(self.trials[:-1])), len(self.trials) - 1, self.trials)

    def test_ambiguous_failure_at_two_samples_is_compared_with_one(self):
        for failure in ("echo 'caught OOM, skipping this batch'", "echo CUDNN_STATUS_EXECUTION_FAILED; exit 1"):
            with self.subTest(failure):
                command = ["sh", "-c", f"[ $0 = 1 ] || {{ {failure}; }}", "{batch}"]
                self.run_gpucheck("batch", "--until-exit", "--json=out.json", "--", *command, scenario={"gpus": 1})
                self.assertEqual(self.read_report()["batch"]["max_per_gpu"], 1)


if __name__ == "__main__":
    unittest.main()
