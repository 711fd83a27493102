// The probes that start, poll and stop one rank's training process, which runs workload/pytorch/confirm_training.py.
#pragma once

#include "checks/framework/probe.hpp"

namespace gpucheck {

/// Entries of the store through which torch.distributed exchanges its addresses. The values are hexadecimal.
using StoreEntries = std::map<std::string, std::string>;

/// The memory that one rank's training process may use.
struct ProcessMemoryLimit {
  std::int64_t total_bytes = 0;  // Includes the CUDA context and the libraries.
  /// The part of the GPU's used memory that is not the job's. Empty if the device shares the host's memory.
  std::optional<std::int64_t> other_process_bytes;
};
GPUCHECK_JSON(ProcessMemoryLimit, total_bytes, other_process_bytes)

struct PytorchTrialRequest {
  Index batch_size = 1;
  bool accumulates_gradients = false;
  bool has_images = false;  // The traced samples have images.
  bool spans_hosts = false;
  ProcessMemoryLimit memory_limit;
};
GPUCHECK_JSON(PytorchTrialRequest, batch_size, accumulates_gradients, has_images, spans_hosts, memory_limit)

enum class TrainingState {
  running,
  trained,
  out_of_memory,
  unsupported,  // The rank lacks a package or CUDA, or the options cannot be run from random weights.
  error,        // Python raised any other exception.
  crashed,
};
GPUCHECK_ENUM_NAMES(TrainingState, "running", "trained", "out-of-memory", "unsupported", "error", "crashed")

struct TrainingMeasurement {
  std::string pytorch_version;
  int step_count = 0;
  double samples_per_second = 0;
  std::optional<Index> tokens_per_sample;
  std::int64_t peak_allocated_bytes = 0;
  std::optional<std::int64_t> peak_reserved_bytes, context_bytes;  // Only on a GPU.
};
GPUCHECK_JSON(TrainingMeasurement, pytorch_version, step_count, samples_per_second, tokens_per_sample,
              peak_allocated_bytes, peak_reserved_bytes, context_bytes)

/// The process sends this as a line of JSON at each phase, and several times a second from a second thread.
struct TrainingStatus {
  TrainingState state = TrainingState::running;
  std::string phase = "starting Python";  // For display. Completes "while ...".
  int phase_index = 0;                    // All ranks pass through the same phases.
  std::int64_t collective_count = 0;      // The collectives that the rank has started.
  int module_count = 0;                   // Grows during a slow import.
  StoreEntries store_entries;             // Those that this rank has set.
  std::string message;                    // The exception, the reason for `unsupported`, or how the process ended.
  TrainingMeasurement measurement;
  // The worker adds these members.
  double status_age_seconds = 0;
  std::string output_tail;  // Only after an error or a crash.
};
GPUCHECK_JSON(TrainingStatus, state, phase, phase_index, collective_count, module_count, store_entries, message,
              measurement, status_age_seconds, output_tail)

/// Starts the process. The interpreter and the model come from this rank's own command line.
extern const Probe<PytorchTrialRequest, Empty> start_training_probe;
/// Passes other ranks' new store entries to the process, and returns its status after at most 0.1 s.
extern const Probe<StoreEntries, TrainingStatus> poll_training_probe;
/// Kills the process, if there is one, and waits until its memory is free.
extern const Probe<Empty, Empty> stop_training_probe;

}  // namespace gpucheck
