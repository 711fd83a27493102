// A cached view of the local file system, or of an unpacked image as its processes would see it.
//
// Symlinks are resolved here, not by the kernel, so that none escapes an image and each path costs only one request to
// a network file system.
#pragma once

#include <sys/stat.h>

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace gpucheck {

struct FileStatus {
  int error = 0;     // The errno of path resolution.
  std::string path;  // The canonical path. After an error, the file or directory that caused it.
  struct stat stat {};
  int link_count = 0;  // Number of symlinks followed.

  [[nodiscard]] bool is_file() const { return error == 0 && S_ISREG(stat.st_mode); }
  [[nodiscard]] bool is_directory() const { return error == 0 && S_ISDIR(stat.st_mode); }
  /// Returns true if the owner, the group or others may execute the file.
  [[nodiscard]] bool has_execute_permission() const { return (stat.st_mode & (S_IXUSR | S_IXGRP | S_IXOTH)) != 0; }
};

struct DirectoryEntry {
  std::string name;
  bool is_directory = false;  // False for a symlink to a directory.
  bool is_link = false;
};

struct DirectoryListing {
  int error = 0;
  std::vector<DirectoryEntry> entries;  // Sorted by name.
};

class FileTree {
 public:
  /// An empty `root` selects the local file system. Relative paths start at the working directory, or at `root` if set.
  explicit FileTree(const std::string& root = {});

  [[nodiscard]] bool is_image() const { return !root_.empty(); }
  [[nodiscard]] std::string make_absolute(std::string_view path) const;
  /// Returns the path by which this process can open the file that `status` describes.
  [[nodiscard]] std::string get_host_path(const FileStatus& status) const { return root_ + status.path; }

  const FileStatus& get_status(const std::string& path);
  const DirectoryListing& list_directory(const std::string& directory);
  /// Lists `directories` in parallel, for later calls of list_directory.
  void read_directories(std::span<const std::string> directories);
  /// Returns the existing paths that match `pattern`, an absolute path with shell wildcards.
  std::vector<std::string> expand_glob(std::string_view pattern);
  /// Returns nullopt unless `path` is a readable regular file of at most 64 MiB.
  std::optional<std::string> read_text_file(const std::string& path);

 private:
  struct Node {
    int error = 0;
    struct stat stat {};
    std::string link_target;
  };
  const Node& get_node(const std::string& resolved_path);
  FileStatus resolve_path(const std::string& path);

  std::string root_;
  std::string working_directory_;
  std::unordered_map<std::string, Node> nodes_;
  std::unordered_map<std::string, FileStatus> statuses_;
  std::unordered_map<std::string, DirectoryListing> listings_;
};

[[nodiscard]] std::string get_parent_directory(std::string_view path);
[[nodiscard]] std::string_view get_file_name(std::string_view path);
[[nodiscard]] std::string join_path(std::string_view directory, std::string_view name);
/// `pattern` may contain shell wildcards.
[[nodiscard]] bool matches_glob(const std::string& pattern, std::string_view name);
/// `patterns` is a space-separated list.
[[nodiscard]] bool matches_any_glob(std::string_view name, std::string_view patterns);

}  // namespace gpucheck
