// Classifies the result of a directory's test.
#pragma once

#include "checks/storage/directory_inspector.hpp"
#include "diagnosis/finding.hpp"

namespace gpucheck {

struct TestedDirectory : JobDirectory {
  DirectoryState state;
};
GPUCHECK_JSON(TestedDirectory, kind, path, variable, use, access, required_bytes, state)

/// The directories of ranks that have the same host, mounts, options and variables. The first rank tested them.
struct StorageGroup {
  RankSet ranks;
  std::string host;
  std::vector<TestedDirectory> directories;

  [[nodiscard]] std::vector<const TestedDirectory*> select_directories(DirectoryKind kind) const;
};

enum class DirectoryFault {
  none,
  unresponsive,
  broken_mount,  // A stale handle, a lost connection or an I/O error.
  wrong_data,
  missing,
  not_directory,
  read_only,
  forbidden,
  full,
  over_quota,
  no_inodes,
  file_size_limit,
  task_limit,  // No thread could be started for the test.
  other_error,
  empty,
  noexec,
  insufficient_space,  // For the SIZE of --output-dir.
  // With these, the job can still start.
  nearly_full,
  few_inodes,
  unreadable_entry,
  undeletable,
  not_created,  // An output directory that does not exist yet.
};

/// Returns true for a fault of the mount itself, which no setting of the job causes.
[[nodiscard]] bool is_mount_fault(DirectoryFault fault);

/// Returns the sum of the sizes of the output directories of `group` on the file system of `directory`.
[[nodiscard]] std::int64_t sum_required_bytes(const StorageGroup& group, const TestedDirectory& directory);
[[nodiscard]] DirectoryFault classify_directory(const StorageGroup& group, const TestedDirectory& directory);
[[nodiscard]] Severity get_fault_severity(const TestedDirectory& directory, DirectoryFault fault);

}  // namespace gpucheck
