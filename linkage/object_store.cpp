#include "linkage/object_store.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <cerrno>
#include <tuple>

#include "base/file_descriptor.hpp"
#include "base/progress.hpp"
#include "linkage/loader_configuration.hpp"
#include "linkage/parallel.hpp"

namespace gpucheck {
namespace {

constexpr std::size_t objects_per_progress_step = 64;

}  // namespace

ObjectFile::ObjectFile(const FileStatus& status, const std::string& host_path)
    : path{status.path}, error{status.error} {
  if (error != 0) return;
  if (!status.is_file()) {
    invalid_reason = status.is_directory() ? "is a directory" : "is not a regular file";
    return;
  }
  const FileDescriptor file{::open(host_path.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK)};
  const auto size = static_cast<std::size_t>(status.stat.st_size);
  void* address = file && size > 0 ? ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), 0) : nullptr;
  if (!file || address == MAP_FAILED) {
    error = errno;
    return;
  }
  bytes = {static_cast<const char*>(address), size};
  ::madvise(address, size, MADV_RANDOM);  // Otherwise each page fault reads ahead megabytes of unused data.
  try {
    elf.emplace(bytes);
  } catch (const InvalidElfError& elf_error) {
    invalid_reason = elf_error.what();
  }
}

ObjectFile::~ObjectFile() {
  if (!bytes.empty()) ::munmap(const_cast<char*>(bytes.data()), bytes.size());
}

void ObjectFile::release_pages() const { ::madvise(const_cast<char*>(bytes.data()), bytes.size(), MADV_DONTNEED); }

ObjectStore::ObjectStore(const std::string& root) : files{root} {}
ObjectStore::~ObjectStore() = default;

const ObjectFile& ObjectStore::open_object(const std::string& path) {
  const FileStatus& status = files.get_status(path);
  if (status.error != 0) return inaccessible_files_.try_emplace({status.error, status.path}, status, "").first->second;
  std::optional<ObjectFile>& file = by_inode_[{status.stat.st_dev, status.stat.st_ino}];
  if (!file && file.emplace(status, files.get_host_path(status)).elf &&
      ++read_object_count_ % objects_per_progress_step == 0)
    begin_step("reading libraries", TimeoutClass::startup);
  return *file;
}

void ObjectStore::read_objects(const std::vector<std::string>& paths) {
  std::vector<std::pair<const FileStatus*, std::optional<ObjectFile>*>> unread_files;
  for (const std::string& path : paths) {
    const FileStatus& status = files.get_status(path);
    if (!status.is_file()) continue;
    const auto [position, is_new] = by_inode_.try_emplace({status.stat.st_dev, status.stat.st_ino});
    if (is_new) unread_files.emplace_back(&status, &position->second);
  }
  run_in_parallel(unread_files.size(), [&](std::size_t index) {
    // Only the calling thread has a step listener.
    static thread_local std::size_t thread_object_count = 0;
    if (++thread_object_count % objects_per_progress_step == 0) begin_step("reading libraries", TimeoutClass::startup);
    const auto [status, file] = unread_files[index];
    try {
      if (const std::optional<ElfObject>& elf = file->emplace(*status, files.get_host_path(*status)).elf)
        std::ignore = elf->get_imported_symbols();
    } catch (const InvalidElfError&) {
      return;  // LoaderModel gets the same error, and reports it.
    }
  });
}

LoaderConfiguration& ObjectStore::get_loader_configuration(const std::string& path) {
  const ObjectFile& file = open_object(path);
  std::unique_ptr<LoaderConfiguration>& configuration = loaders_[&file];
  if (!configuration) configuration = std::make_unique<LoaderConfiguration>(files, *file.elf);
  return *configuration;
}

}  // namespace gpucheck
