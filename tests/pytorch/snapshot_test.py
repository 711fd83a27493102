"""`gpucheck batch --snapshot`, on snapshots from the fake allocator, which also determines the true limit."""

import dataclasses
import functools
import json
import os
import pickle
import random
import sys
import unittest
from pathlib import Path

from support import CommandTest

sys.path.insert(0, str(Path(__file__).with_name("fake_allocator")))
from fake_training import Job, can_train, find_true_limit, load_model, train_model  # noqa: E402
from torch.cuda.memory import Allocator, FakeDriver, MiB, OutOfMemoryError  # noqa: E402

CAPACITY = 2048 * MiB
CONTEXT_BYTES = 600 * MiB
FRAMES = [{"filename": "/é/節點\\u.py\n", "line": line, "name": "forward"} for line in range(5)]


def record_snapshot(batch, job, *, first_step=None, max_entries=None, capacity=1 << 44, empties_cache=False, **changes):
    """Enables the history after `first_step` steps, or before the model is loaded if that is None."""
    job = dataclasses.replace(job, **changes)
    allocator = Allocator(FakeDriver(capacity))
    if first_step is None:
        allocator.record_history(max_entries)
    steps = train_model(allocator, job, load_model(allocator, job), batch)
    for _ in range(first_step or 0):
        next(steps)
    if empties_cache:
        allocator.empty_cache()
    allocator.record_history(max_entries)
    try:
        list(steps)
    except OutOfMemoryError:
        pass
    snapshot = allocator.make_snapshot()
    for entry in snapshot["device_traces"][0]:
        entry["frames"] = list(FRAMES)
    return snapshot


@functools.cache
def get_true_limit(job_json):
    return find_true_limit(Job(**json.loads(job_json)), CAPACITY)


class SnapshotTest(CommandTest):
    def write_snapshots(self, snapshots, protocol=pickle.DEFAULT_PROTOCOL):
        return [
            f"--snapshot={batch}={self.write_file(f'{batch}.pickle', pickle.dumps(snapshot, protocol))}"
            for batch, snapshot in snapshots.items()
        ]

    def estimate_batch(self, snapshots, *options, status=0, memory=CAPACITY + CONTEXT_BYTES, **keywords):
        arguments = [*self.write_snapshots(snapshots, **keywords), "--memory", str(memory), *options]
        self.run_gpucheck("batch", *arguments, "--json", "out.json", status=status)
        report = json.loads(self.read_file("out.json"))
        return report["batch"] | {"checks": [finding["check"] for finding in report["findings"]]}

    def assert_safe(self, result, job, min_fraction=0.92, checks=()):
        limit = get_true_limit(json.dumps(dataclasses.asdict(job)))
        self.assertTrue(can_train(job, result["recommended_per_gpu"], CAPACITY), result)
        # With fragmentation, an isolated size above the limit can train too.
        self.assertTrue(result["max_per_gpu"] <= 1.02 * limit or can_train(job, result["max_per_gpu"], CAPACITY))
        self.assertGreaterEqual(result["recommended_per_gpu"], min_fraction * limit)
        self.assertEqual(result["checks"], list(checks))

    def assert_refused(self, snapshots, expected_cause):
        message = self.run_expecting_usage_error("batch", "--memory=8GiB", *self.write_snapshots(snapshots))
        self.assertIn(expected_cause, message)
        self.assertIn("_record_memory_history() before the model is loaded", message)

    def test_every_protocol_gives_the_same_result(self):
        snapshots = {batch: record_snapshot(batch, Job()) for batch in (2, 4)}
        results = [self.estimate_batch(snapshots, protocol=protocol) for protocol in range(6)]
        self.assertEqual(results, results[:1] * 6)
        self.assert_safe(results[0], Job())
        self.assertEqual(self.read_report()["batch"]["engine"], "snapshot")

    def test_histories_that_start_and_end_at_different_points(self):
        cases = {
            "enabled after loading": ({"first_step": 0}, {"first_step": 0}),
            "enabled at different times": ({}, {"first_step": 0}),
            "max_entries not reached": ({"max_entries": 10_000}, {"first_step": 0, "max_entries": 10_000}),
            "more steps": ({}, {"step_count": 7}),
            "fewer steps": ({"step_count": 4}, {"step_count": 1}),
        }
        for job in (Job(), Job(padding_bytes=3 * MiB + 512)):
            for name, (first, second) in cases.items():
                with self.subTest(name, job=job):
                    snapshots = {2: record_snapshot(2, job, **first), 4: record_snapshot(4, job, **second)}
                    self.assert_safe(self.estimate_batch(snapshots), job)

    def test_programs_whose_allocations_are_not_simply_proportional(self):
        for job, batches in [
            (Job(min_workspace_batch=3), (2, 4)),
            (Job(gather_bytes=100 * MiB), (2, 3)),
            (Job(pair_bytes=200_000), (2, 4)),
            (Job(padding_bytes=MiB), (3, 5, 16)),
            (Job(), (1, 2)),
            (Job(), (200, 300)),
        ]:
            with self.subTest(job=job, batches=batches):
                result = self.estimate_batch({batch: record_snapshot(batch, job) for batch in batches})
                self.assert_safe(result, job, min_fraction=0.9)

    def test_histories_without_the_first_step_are_refused(self):
        # The limit is 89, but a batch of 78 fails from fragmentation, which a reconstructed first step does not show.
        job = Job(width=768, padding_bytes=MiB)
        for recording in [
            {"first_step": 1},
            {"first_step": 2},
            {"first_step": 1, "empties_cache": True},
            {"max_entries": 424},
            {"step_count": 2, "max_entries": 300},  # Begins in the first forward pass.
        ]:
            with self.subTest(recording):
                snapshots = {batch: record_snapshot(batch, job, **recording) for batch in (2, 3)}
                self.assert_refused(snapshots, "first training step")

    def test_first_step_in_only_one_history_is_refused(self):
        # The limit is 107. A fit of the first step to the other history's second step gives 113.
        job = Job(token_count=256, layer_count=2, step_count=2, padding_bytes=MiB, min_workspace_batch=3)
        snapshots = {2: record_snapshot(2, job), 4: record_snapshot(4, job, max_entries=110)}
        self.assert_refused(snapshots, "at a batch of 4 lacks the start of the first training step")
        self.assert_safe(self.estimate_batch(snapshots | {4: record_snapshot(4, job)}), job)

    def test_history_shorter_than_a_step_is_refused(self):
        # At a batch of 4, an activation has the size of a weight, and only the neighboring events tell them apart.
        job = Job(layer_count=2, min_workspace_batch=3)
        for short_batch, complete_batch in [(4, 8), (8, 4), (4, 2)]:
            complete = record_snapshot(complete_batch, job)
            for max_entries in (0, 1, 20, 40, 54, 59, 80, 110):
                with self.subTest(short_batch=short_batch, complete_batch=complete_batch, max_entries=max_entries):
                    short = record_snapshot(short_batch, job, max_entries=max_entries)
                    self.assert_refused({short_batch: short, complete_batch: complete}, f"at a batch of {short_batch} ")
        for max_entries in (0, 1, 40):
            with self.subTest(max_entries=max_entries):
                snapshots = {batch: record_snapshot(batch, job, max_entries=max_entries) for batch in (16, 32)}
                self.assert_refused(snapshots, "entire forward and backward pass")

    def test_histories_that_do_not_align_are_refused(self):
        snapshots = {2: record_snapshot(2, Job()), 4: record_snapshot(4, Job(), gather_bytes=9 * MiB)}
        self.assert_refused(snapshots, "no counterpart")

    def test_recommendation_trains_for_random_programs_and_histories(self):
        for seed in range(20):
            choose = random.Random(seed).choice
            job = Job(
                token_count=choose([64, 128, 197]),
                width=choose([512, 768]),
                layer_count=choose([2, 4]),
                step_count=6,
                padding_bytes=choose([0, 512]),
                gather_bytes=choose([0, 9 * MiB]),
                min_workspace_batch=choose([0, 3]),
            )
            snapshots = {
                batch: record_snapshot(batch, job, step_count=choose([2, 3, 4]), first_step=choose([None, 0]))
                for batch in choose([(2, 3), (2, 4), (4, 8), (2, 32)])
            }
            with self.subTest(seed=seed):
                self.assert_safe(self.estimate_batch(snapshots), job)

    def test_single_step_is_rejected(self):
        job = Job(width=1024, layer_count=8, token_count=32)
        for first_step in (None, 0):
            with self.subTest(first_step=first_step):
                snapshots = {size: record_snapshot(size, job, step_count=1, first_step=first_step) for size in (2, 4)}
                error = self.run_expecting_usage_error("batch", "--memory=8GiB", *self.write_snapshots(snapshots))
                self.assertIn("no history contains a second training step", error)

    def test_variable_lengths_use_the_longest_samples(self):
        job = Job(token_counts={"4": 90})
        result = self.estimate_batch({batch: record_snapshot(batch, job) for batch in (2, 4)})
        self.assert_safe(result, Job(), checks=["batch.snapshot"])

    def test_fullest_device_limits_the_batch(self):
        def record_two_devices(batch):
            first, second = record_snapshot(batch, Job(token_count=64)), record_snapshot(batch, Job())
            return {
                "segments": first["segments"] + [segment | {"device": 2} for segment in second["segments"]],
                "device_traces": [*first["device_traces"], [], *second["device_traces"]],
            }

        snapshots = {batch: record_two_devices(batch) for batch in (2, 4)}
        self.assert_safe(self.estimate_batch(snapshots, memory=CAPACITY + 2 * CONTEXT_BYTES), Job())
        arguments = self.write_snapshots(snapshots | {4: record_snapshot(4, Job())})
        self.assertIn("number of GPUs", self.run_expecting_usage_error("batch", "--memory=8GiB", *arguments))

    def test_snapshot_at_an_out_of_memory_error(self):
        failed = {batch: record_snapshot(batch, Job(), capacity=CAPACITY) for batch in (300, 400)}
        self.assert_refused({5: record_snapshot(5, Job()), 300: failed[300]}, "because it ran out of memory")
        self.assert_refused(failed, "every snapshot ends with an out-of-memory error")

    def test_batch_options(self):
        snapshots = {batch: record_snapshot(batch, Job()) for batch in (2, 4)}
        result = self.estimate_batch(snapshots, "--global-batch=1024", "--ranks=2", memory=CAPACITY + 2 * CONTEXT_BYTES)
        self.assertEqual((result["recommended_per_gpu"], result["accumulation_steps"]), (128, 4))
        self.assertEqual(self.estimate_batch(snapshots, "--max-batch=50", "--batch-step=8")["recommended_per_gpu"], 48)
        self.assertEqual(self.estimate_batch(snapshots, "--batch-size=100")["checks"], [])
        self.assertEqual(self.estimate_batch(snapshots, "--batch-size=200", status=1)["checks"], ["batch.memory"])
        self.assertEqual(self.estimate_batch(snapshots, memory=CONTEXT_BYTES // 2, status=1)["max_per_gpu"], 0)

    def test_invalid_options(self):
        first, second = self.write_snapshots({batch: record_snapshot(batch, Job()) for batch in (2, 4)})
        self.run_gpucheck("batch", first, second, "--target-gpu=H100")
        for arguments, expected_text in [
            ([first, second], "--memory"),
            ([first, first, "--memory=8GiB"], "different batch sizes"),
            ([first, "--snapshot=4.pickle", "--memory=8GiB"], "BATCH=FILE"),
            ([first, "--snapshot=4=absent", "--memory=8GiB"], "cannot read absent"),
            ([first, "--snapshot=4=.", "--memory=8GiB"], "cannot read ."),
            ([first, "--snapshot=4=2.pickle", "--memory=8GiB"], "no allocation"),
            ([first, second, "--memory=8GiB", "--model=gpt2"], "cannot be combined"),
            ([first, second, "--memory=8GiB", "--json=4.pickle"], "input"),
        ]:
            with self.subTest(arguments):
                self.assertIn(expected_text, self.run_expecting_usage_error("batch", *arguments))

    def test_invalid_files_are_rejected_and_never_executed(self):
        class CreatesDirectory:
            def __reduce__(_):
                return os.mkdir, (str(self.directory / "executed"),)

        snapshot = record_snapshot(2, Job())
        expanding = functools.reduce(lambda inner, _: [inner, inner], range(50), [])
        emptied = [segment for segment in snapshot["segments"] if segment["blocks"][0]["state"] != "inactive"]
        cases = [(pickle.dumps({"frames": [CreatesDirectory()]}, protocol), "not plain data") for protocol in range(6)]
        cases += [
            (pickle.dumps(snapshot)[:-1000], "truncated"),
            (b"", "truncated"),
            (b'{"segments": []}', "not a valid pickle"),
            (pickle.dumps(expanding), "expand"),
            (pickle.dumps({"entries": []}), "'segments'"),
            (pickle.dumps({"segments": []}), "no GPU allocations"),
            (pickle.dumps(snapshot | {"segments": []}), "neither freed nor in a segment"),
            (pickle.dumps({"segments": [snapshot["segments"][0] | {"total_size": -1}]}), "total_size"),
            (pickle.dumps({"segments": emptied}), "_record_memory_history"),
        ]
        arguments = ["batch", "--memory=8GiB", *self.write_snapshots({2: snapshot}), "--snapshot=4=bad"]
        for content, expected_text in cases:
            with self.subTest(expected_text):
                self.write_file("bad", content)
                self.assertIn(expected_text, self.run_expecting_usage_error(*arguments))
        self.assertFalse((self.directory / "executed").exists())
        os.truncate(self.directory / "bad", 3 << 30)
        self.assertIn("larger than 2", self.run_expecting_usage_error(*arguments))


if __name__ == "__main__":
    unittest.main()
