// The options that the stages use. Each process parses its own command line; no setting is sent in a message.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "base/json.hpp"
#include "device/device.hpp"
#include "workload/batch_request.hpp"

namespace gpucheck {

struct LibrarySettings {
  std::string program;               // --program: a path, "none", or empty for the default.
  std::vector<std::string> modules;  // --import
};

struct OutputDirectory {
  std::string path;
  std::optional<std::int64_t> required_bytes;
};

struct StorageSettings {
  std::vector<OutputDirectory> output_directories;  // --output-dir
  std::vector<std::string> data_directories;        // --data-dir
};

enum class StageName { launch, libraries, storage, devices, compute, collectives, batch };
GPUCHECK_ENUM_NAMES(StageName, "launch", "libraries", "storage", "devices", "compute", "collectives", "batch")

struct Settings {
  std::set<StageName> only_stages;
  std::set<StageName> skipped_stages;

  DeviceKind device = DeviceKind::cuda;
  std::vector<int> gpu_ids;
  int ranks_per_gpu = 1;
  std::optional<int> gpus_per_process;
  std::optional<int> expected_gpu_count;
  std::optional<std::int64_t> memory_bytes;
  BatchRequest batch;

  LibrarySettings libraries;
  StorageSettings storage;

  std::optional<Seconds> timeout;
  std::optional<Seconds> time_limit;
  std::optional<Seconds> soak_duration;
  std::optional<Json> baseline;  // A saved report.

  [[nodiscard]] bool is_stage_enabled(StageName stage) const {
    return (only_stages.empty() || only_stages.contains(stage)) && !skipped_stages.contains(stage);
  }
  /// Returns the part of --soak for `stage`: 10% for the batch stage on GPUs, and 45% each for compute and collectives.
  /// The weights are normalized over the stages that run.
  [[nodiscard]] std::optional<Seconds> get_soak_duration(StageName stage) const {
    const auto get_weight = [this](StageName name) {
      constexpr double batch_weight = 0.1;
      if (!is_stage_enabled(name)) return 0.0;
      if (name != StageName::batch) return (1 - batch_weight) / 2;
      return device == DeviceKind::cuda ? batch_weight : 0.0;
    };
    if (!soak_duration || get_weight(stage) == 0) return std::nullopt;
    return *soak_duration * get_weight(stage) /
           (get_weight(StageName::compute) + get_weight(StageName::collectives) + get_weight(StageName::batch));
  }
  /// Returns true if an enabled stage needs each rank to be bound to its device.
  [[nodiscard]] bool uses_devices() const {
    return is_stage_enabled(StageName::devices) || is_stage_enabled(StageName::compute) ||
           is_stage_enabled(StageName::collectives) || is_stage_enabled(StageName::batch);
  }
};

}  // namespace gpucheck
