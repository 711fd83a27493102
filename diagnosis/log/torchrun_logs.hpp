// The files that `torchrun --log-dir` writes for each rank:
// RUN/attempt_N/LOCAL_RANK/{stdout.log,stderr.log,error.json}.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>

#include "diagnosis/log/job.hpp"

namespace gpucheck {

struct TorchrunLogPath {
  std::string run_directory;  // Absolute. Each host's agent creates its own.
  int attempt = 0;
  int local_rank = 0;
};

[[nodiscard]] std::optional<TorchrunLogPath> parse_torchrun_log_path(const std::string& path);

/// Returns the global rank of each per-rank log, unless `job` has several hosts and shows no rank of that log's host.
/// Requires that the events' ranks are still those of their own lines.
[[nodiscard]] std::map<const ScannedLog*, int> find_torchrun_ranks(std::span<const ScannedLog> logs,
                                                                   const LoggedJob& job);

}  // namespace gpucheck
