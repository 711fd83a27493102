// Maps each ELF file once, regardless of how many paths refer to it.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "linkage/elf_object.hpp"
#include "linkage/file_tree.hpp"

namespace gpucheck {

class ObjectFile {
 public:
  ObjectFile(const FileStatus& status, const std::string& host_path);
  ObjectFile(const ObjectFile&) = delete;
  ObjectFile& operator=(const ObjectFile&) = delete;
  ~ObjectFile();

  std::string path;            // Same as FileStatus::path.
  int error = 0;               // The errno of open or mmap.
  std::string invalid_reason;  // Why a readable file cannot be loaded; follows the file name.
  std::optional<ElfObject> elf;
  std::string_view bytes;
  /// A cache for LoaderModel: files that together define every symbol that this file requires.
  mutable std::optional<std::vector<const ObjectFile*>> symbol_providers;

  /// Limits resident memory during a long scan. `bytes` remains valid.
  void release_pages() const;
};

class LoaderConfiguration;

class ObjectStore {
 public:
  explicit ObjectStore(const std::string& root = {});
  ~ObjectStore();

  FileTree files;

  const ObjectFile& open_object(const std::string& path);
  /// Opens `paths` and reads their imported symbols in parallel, for later calls of open_object.
  void read_objects(const std::vector<std::string>& paths);
  /// Returns the configuration of the dynamic loader at `path`, which must be an ELF object.
  LoaderConfiguration& get_loader_configuration(const std::string& path);

 private:
  std::map<std::pair<dev_t, ino_t>, std::optional<ObjectFile>> by_inode_;
  std::map<std::pair<int, std::string>, ObjectFile> inaccessible_files_;
  std::map<const ObjectFile*, std::unique_ptr<LoaderConfiguration>> loaders_;
  std::size_t read_object_count_ = 0;
};

}  // namespace gpucheck
