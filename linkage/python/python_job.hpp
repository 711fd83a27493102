// What the run-time checks know about a Python job: its environment, its PyTorch, and the packages that it uses.
#pragma once

#include <string>

#include "linkage/auditor.hpp"
#include "linkage/python/job_source.hpp"
#include "linkage/python/package_import.hpp"

namespace gpucheck {

class PythonJob {
 public:
  /// `script` is empty if the user specified only the environment.
  PythonJob(Auditor& job_auditor, const PythonEnvironment& environment, PackageImporter& package_importer,
            const std::string& script);

  Auditor& auditor;
  const PythonEnvironment& python;
  PackageImporter& importer;

  /// Returns null unless PyTorch is installed and loads.
  [[nodiscard]] const ImportSimulation* get_torch() const;
  /// Returns the CUDA version of PyTorch, or 0 if it does not load, has no CUDA or the job runs on the CPU.
  [[nodiscard]] int get_torch_cuda_version() const;
  [[nodiscard]] bool runs_on_cpu() const { return auditor.options.no_gpu_severity == Severity::note; }
  /// Returns an empty string if the variable is not set.
  [[nodiscard]] std::string get_variable(std::string_view name) const;
  /// Returns the path of `relative_path` in `package`, or an empty string if it does not exist.
  [[nodiscard]] std::string find_package_file(const std::string& package, std::string_view relative_path) const;
  [[nodiscard]] std::string read_package_file(const std::string& package, std::string_view relative_path) const;
  /// Returns PyTorch's requirement of the distribution `name`, such as "triton==3.4.0", without its marker.
  [[nodiscard]] std::optional<std::string> find_torch_requirement(const std::string& name) const;

  /// Returns the severity of a fault in `module`: fail if the job names it, warn if the job may use it, else note.
  [[nodiscard]] Severity get_severity_by_use(std::string_view module) const;
  /// Like get_severity_by_use, for a `package` whose installation shows an intent to use it.
  [[nodiscard]] Severity get_severity_if_installed(std::string_view package) const;
  /// Returns false if the script passes only C++ to torch.utils.cpp_extension.
  [[nodiscard]] bool may_compile_cuda_sources() const;

 private:
  [[nodiscard]] bool is_imported_by_option(std::string_view module) const;

  bool has_script_;
  JobSource source_;
};

}  // namespace gpucheck
