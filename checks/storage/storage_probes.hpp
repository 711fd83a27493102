// The probes of the storage stage. A request carries only numbers: each rank derives the paths from its own command
// line and variables.
#pragma once

#include "checks/framework/probe.hpp"
#include "checks/storage/directory_faults.hpp"
#include "checks/storage/resource_limits.hpp"

namespace gpucheck {

struct InspectionRequest {
  std::uint64_t run_id = 0;  // Random. It is a part of the test files' names.
  bool keeps_test_files = false;
};
GPUCHECK_JSON(InspectionRequest, run_id, keeps_test_files)

struct InspectionResult {
  std::vector<TestedDirectory> directories;
  bool is_native_program = false;
};
GPUCHECK_JSON(InspectionResult, directories, is_native_program)

/// Returns the time after which a directory counts as unresponsive.
[[nodiscard]] Seconds get_storage_timeout(const Settings& settings);

/// Returns a hash that is equal for ranks of one host that would get equal results.
extern const Probe<Empty, std::uint64_t> storage_key_probe;
/// Its argument is the number of ranks on the host.
extern const Probe<int, ResourceLimits> resource_limits_probe;
extern const Probe<InspectionRequest, InspectionResult> inspect_directories_probe;
/// These two follow an inspection with `keeps_test_files`, and return the new states of its directories.
extern const Probe<std::vector<std::set<int>>, std::vector<DirectoryState>> find_test_files_probe;
extern const Probe<Empty, std::vector<DirectoryState>> remove_test_files_probe;
/// Tests the directories that a fix can propose.
extern const Probe<InspectionRequest, InspectionResult> inspect_alternatives_probe;

}  // namespace gpucheck
