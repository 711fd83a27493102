// The file operations that test one directory. Each can block indefinitely, so only the storage helper runs them.
#pragma once

#include <functional>
#include <future>

#include "checks/storage/job_directories.hpp"
#include "system/mounts.hpp"

namespace gpucheck {

/// The last phase that a directory's test has completed.
enum class InspectionPhase { none, inspected, compared, cleaned_up };
GPUCHECK_ENUM_NAMES(InspectionPhase, "none", "inspected", "compared", "cleaned-up")

struct FileError {
  int number = 0;         // errno
  std::string operation;  // For display: "creating a file in /data".
};
GPUCHECK_JSON(FileError, number, operation)

struct DirectoryState {
  InspectionPhase phase = InspectionPhase::none;
  bool has_timed_out = false;  // In the phase after `phase`.
  Mount mount;                 // After a timeout, the mount that was being accessed.
  std::string resolved_path;   // The directory, or its nearest existing ancestor, without links.
  int missing_level_count = 0;
  std::optional<FileError> error;
  FileSystemSpace space;
  bool has_entries = false;
  bool has_wrong_data = false;
  int readable_file_count = 0;
  std::string test_file;          // Not empty while the test file can exist.
  std::set<int> visible_writers;  // The ranks whose test files are in this directory.
};
GPUCHECK_JSON(DirectoryState, phase, has_timed_out, mount, resolved_path, missing_level_count, error, space,
              has_entries, has_wrong_data, readable_file_count, test_file, visible_writers)

/// Determines the name and the content of a test file.
struct TestFileId {
  std::uint64_t run_id = 0;
  int rank = 0;
  int index = 0;  // Distinguishes the directories of one rank, which can be the same directory.
};

class DirectoryInspector {
 public:
  using StateListener = std::function<void(const DirectoryState&)>;

  /// Calls `on_change` after each phase, and before an operation that can block on another mount.
  DirectoryInspector(fs::path path, DirectoryAccess access, TestFileId file_id, const std::vector<Mount>& mounts,
                     StateListener on_change);

  /// Creates no directory: if `path` does not exist yet, its nearest existing ancestor is tested.
  void inspect_directory();
  /// Looks for the test files of `writer_ranks`, and retries until `timeout` expires or `stop` is ready.
  void find_test_files(const std::set<int>& writer_ranks, Seconds timeout, const std::shared_future<void>& stop);
  void remove_test_file();

 private:
  void resolve_path();
  void select_mount(const fs::path& path);
  void test_write();
  void sample_files(const fs::path& directory, int depth);
  void complete_phase(InspectionPhase phase);

  fs::path path_;
  DirectoryAccess access_;
  TestFileId file_id_;
  const std::vector<Mount>& mounts_;
  StateListener on_change_;
  DirectoryState state_;
  int sampled_entry_count_ = 0;
};

}  // namespace gpucheck
