// Converts the directory tests of all hosts to findings.
#pragma once

#include "checks/storage/directory_faults.hpp"

namespace gpucheck {

struct StorageFixContext {
  /// The directories of list_alternative_directories, on each host. Without them, no fix names a new location.
  std::vector<StorageGroup> alternatives;
  int user_id = 0;
  bool needs_forwarding = false;  // The launcher passes only the variables that its -x option names to other hosts.
  Seconds timeout{};
};

[[nodiscard]] Findings evaluate_directories(const std::vector<StorageGroup>& groups, const StorageFixContext& context);
/// Reports the compile caches that several hosts share on a network file system.
[[nodiscard]] Findings evaluate_shared_caches(const std::vector<StorageGroup>& groups,
                                              const StorageFixContext& context);

/// Returns, for each output directory, up to three ranks whose test files all groups look for. With several writers,
/// the result does not depend on whether one of them is the faulty host.
[[nodiscard]] std::vector<std::set<int>> select_writer_ranks(const std::vector<StorageGroup>& groups);
/// Reports an output directory that is not the same on all hosts, and an option that only some ranks have.
[[nodiscard]] Findings evaluate_directory_sharing(const std::vector<StorageGroup>& groups,
                                                  const StorageFixContext& context);

}  // namespace gpucheck
