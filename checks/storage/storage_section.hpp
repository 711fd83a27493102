// The "storage" section of the report.
#pragma once

#include "checks/storage/directory_faults.hpp"

namespace gpucheck {

/// One of the job's directories, as seen by the rank with the least free space in it.
struct DirectoryRow {
  DirectoryKind kind = DirectoryKind::temporary;
  std::string path;
  int rank = 0;
  std::optional<std::string> variable;
  std::optional<bool> exists;  // Unknown after a timeout or an error.
  std::string mount_point;
  std::string file_system;
  std::optional<std::int64_t> available_bytes;
  std::optional<std::int64_t> available_inodes;
  std::optional<std::int64_t> required_bytes;
};
GPUCHECK_REPORT_JSON(DirectoryRow, (kind, "kind"), (path, "path"), (rank, "rank"), (variable, "variable"),
                     (exists, "exists"), (mount_point, "mount_point"), (file_system, "file_system"),
                     (available_bytes, "available_bytes"), (available_inodes, "available_inodes"),
                     (required_bytes, "required_bytes"))

struct StorageSection {
  std::vector<DirectoryRow> directories;
  std::optional<std::int64_t> open_file_limit;  // The minimum over all ranks.
};
GPUCHECK_REPORT_JSON(StorageSection, (directories, "directories"), (open_file_limit, "open_file_limit"))

/// Returns one row for each cache, for the temporary directory and for each option, whatever the number of groups.
[[nodiscard]] std::vector<DirectoryRow> make_directory_rows(const std::vector<StorageGroup>& groups);
[[nodiscard]] std::string format_directory_row(const DirectoryRow& row);

}  // namespace gpucheck
