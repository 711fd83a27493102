// The storage helper is a process that tests directories for a worker, each on its own thread. An operation on an
// unresponsive mount can survive SIGKILL, and in the worker it would block the GPU and the later stages. The helper
// also outlives a killed worker long enough to remove its test files.
#pragma once

#include "base/file_descriptor.hpp"
#include "checks/storage/directory_inspector.hpp"

namespace gpucheck {

inline constexpr std::string_view storage_helper_flag = "--internal-storage";

/// The helper's main function. It does not return.
[[noreturn]] void run_storage_helper(const std::vector<std::string>& arguments);

/// The worker's handle to a helper. Each method returns the states of all directories, after at most `timeout`.
class StorageHelper {
 public:
  /// Starts the helper. Throws std::system_error.
  StorageHelper(std::vector<JobDirectory> directories, std::uint64_t run_id, int rank, Seconds timeout);
  StorageHelper(const StorageHelper&) = delete;
  StorageHelper& operator=(const StorageHelper&) = delete;
  ~StorageHelper();

  /// The test files of output directories remain until `remove_test_files`.
  const std::vector<DirectoryState>& wait_for_inspection();
  /// `writer_ranks` has, for each output directory, the ranks whose test files should be visible in it.
  const std::vector<DirectoryState>& find_test_files(const std::vector<std::set<int>>& writer_ranks);
  const std::vector<DirectoryState>& remove_test_files();

 private:
  const std::vector<DirectoryState>& wait_for_phase(InspectionPhase phase);
  void receive_states();

  std::vector<JobDirectory> directories_;
  Seconds timeout_;
  std::vector<DirectoryState> states_;
  FileDescriptor socket_;
  pid_t pid_ = -1;
  std::string received_text_;
};

}  // namespace gpucheck
