// The directories that a job uses, located as its packages locate them. Nothing here accesses those directories.
#pragma once

#include <set>

#include "base/named_enum.hpp"
#include "base/process.hpp"
#include "checks/framework/settings.hpp"

namespace gpucheck {

enum class DirectoryKind {
  temporary,
  triton,
  inductor,
  extensions,
  hub,
  transformers,
  xet,
  datasets,
  modules,
  output,
  data,
};
GPUCHECK_ENUM_NAMES(DirectoryKind, "temporary", "triton", "inductor", "extensions", "hub", "transformers", "xet",
                    "datasets", "modules", "output", "data")

struct DirectoryKindInfo {
  std::string_view label;
  std::string_view variable;  // It overrides all others that select the directory. Empty for an option.
  bool is_compile_cache = false;
};

[[nodiscard]] const DirectoryKindInfo& get_kind_info(DirectoryKind kind);

/// The evidence that the job uses a directory.
enum class DirectoryUse {
  possible,    // The job's program is unknown.
  installed,   // The package is installed.
  configured,  // One of the package's variables selects the directory.
  required,    // --import names the package, or an option names the directory.
};
GPUCHECK_ENUM_NAMES(DirectoryUse, "possible", "installed", "configured", "required")

/// The test that a directory gets.
enum class DirectoryAccess {
  list,           // It may be absent or empty.
  read_files,     // Reads a sample of its files.
  write,          // Writes a file, and reads it back.
  write_durably,  // The same with fsync, and without the page cache.
};
GPUCHECK_ENUM_NAMES(DirectoryAccess, "list", "read-files", "write", "write-durably")

struct JobDirectory {
  DirectoryKind kind = DirectoryKind::temporary;
  std::string path;      // Absolute. Empty if `variable` is empty and the package rejects that.
  std::string variable;  // The variable that selected `path`; empty for the default.
  DirectoryUse use = DirectoryUse::required;
  DirectoryAccess access = DirectoryAccess::write;
  std::optional<std::int64_t> required_bytes;
};
GPUCHECK_JSON(JobDirectory, kind, path, variable, use, access, required_bytes)

enum class JobProgram { unknown, native, python };

struct JobPackages {
  JobProgram program = JobProgram::unknown;
  std::set<std::string, std::less<>> names;
  bool has_transformers_4 = false;  // Version 5 ignores TRANSFORMERS_CACHE.
};

/// Returns the packages of `program` that have a cache. `program` is an absolute path, or empty.
[[nodiscard]] JobPackages find_job_packages(const std::string& program, const Environment& environment);

/// Returns the temporary directory, the caches that the job can use, and then the directories of the options.
[[nodiscard]] std::vector<JobDirectory> list_job_directories(const Settings& settings, const JobPackages& packages,
                                                             const Environment& environment,
                                                             const std::string& working_directory);

/// Returns the directories that a fix can propose instead of an unusable one, in order of preference.
[[nodiscard]] std::vector<JobDirectory> list_alternative_directories(const Environment& environment,
                                                                     const std::string& working_directory);

}  // namespace gpucheck
