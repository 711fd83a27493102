#include "linkage/python/toolchain_audit.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.hpp"
#include "linkage/bytes.hpp"
#include "linkage/python/cuda_compiler.hpp"
#include "linkage/python/installer.hpp"

namespace gpucheck {
namespace {

class ToolchainAudit {
 public:
  explicit ToolchainAudit(const PythonJob& job) : job_{job} {}

  void check_triton() {
    if (!has_cuda_triton() || job_.runs_on_cpu() || job_.get_variable("TRITON_INTERPRET") == "1") return;
    check_triton_tools("Triton", job_.get_severity_by_use("triton"));
    // These packages cannot run without their Triton kernels. The first three are never another's dependency.
    for (const std::string package : {"vllm", "sglang", "unsloth", "liger_kernel", "fla", "mamba_ssm"}) {
      if (job_.find_package_file(package, "__init__.py").empty()) continue;
      check_triton_tools(package + "'s Triton kernels", matches_any_glob(package, "vllm sglang unsloth")
                                                            ? job_.get_severity_if_installed(package)
                                                            : job_.get_severity_by_use(package));
    }
  }

  void check_torch_compile() {
    if (job_.get_torch() == nullptr || job_.find_package_file("torch", "_inductor").empty() ||
        job_.get_variable("TORCHDYNAMO_DISABLE") == "1" || job_.get_variable("TORCH_COMPILE_DISABLE") == "1")
      return;
    const std::string user = "torch.compile";
    const Severity severity = std::max(job_.get_severity_by_use(user), job_.get_severity_by_use("torch._inductor"));
    const bool uses_gpu = job_.get_torch_cuda_version() != 0;
    if (uses_gpu && has_cuda_triton()) check_triton_tools(user, severity);
    if (uses_gpu && !job_.python.has_package("triton") && severity != Severity::note) {
      add_problem(user, severity,
                  ToolchainProblem{.component = ToolchainProblem::Component::triton,
                                   .summary = "Triton is not installed",
                                   .evidence = {"Inductor generates Triton kernels for a GPU"},
                                   .fix = format_install_command(
                                       job_.python, {job_.find_torch_requirement("triton").value_or("triton")})});
    }
    // On a GPU, Inductor compiles C++ only for the operations of a graph that run on the CPU.
    add_problem(user, uses_gpu ? std::min(severity, Severity::warn) : severity, check_cxx_compiler(job_, "g++"));
    add_problem(user, severity, check_python_headers(job_));
  }

  void check_cpp_extension() {
    if (job_.get_torch() == nullptr || job_.find_package_file("torch", "utils/cpp_extension.py").empty()) return;
    const std::string user = "torch.utils.cpp_extension";
    const Severity severity = job_.get_severity_by_use(user);
    check_extension_tools(user, severity);
    add_problem(user, severity, check_ninja(job_));
    if (job_.get_torch_cuda_version() != 0 && job_.may_compile_cuda_sources())
      add_problem(user, severity, check_nvcc(job_, ExtensionBuilder::cpp_extension));
  }

  void check_deepspeed() {
    if (job_.get_torch() == nullptr || job_.find_package_file("deepspeed", "ops/op_builder").empty()) return;
    const std::string user = "DeepSpeed's ops";
    const bool uses_gpu = job_.get_torch_cuda_version() != 0;
    const Severity severity_if_installed = job_.get_severity_if_installed("deepspeed");
    const Severity severity_by_use = job_.get_severity_by_use("deepspeed");
    // Ops that were prebuilt with DS_BUILD_* are assumed to be those that the job needs.
    const std::string build = job_.read_package_file("deepspeed", "git_version_info_installed.py");
    const std::string_view ops = slice_bytes(build, build.find("installed_ops"));
    const bool is_prebuilt = contains(ops.substr(0, ops.find('}')), "True");
    // DeepSpeed compiles only the ops that its configuration selects, so it can run in an image without compilers.
    const bool is_runtime_image = check_cxx_compiler(job_, "c++") || (uses_gpu && check_cuda_home(job_));
    const Severity severity = is_prebuilt ? Severity::note : is_runtime_image ? severity_by_use : severity_if_installed;
    check_extension_tools(user, severity);
    // The job may activate the environment, which puts its ninja on PATH.
    const bool has_ninja = find_job_executable(job_, job_.python.prefix + "/bin/ninja").has_value();
    add_problem(user, has_ninja ? std::min(severity, severity_by_use) : severity, check_ninja(job_));
    if (!uses_gpu) return;
    add_problem(user, severity, check_nvcc(job_, ExtensionBuilder::deepspeed));
    // On a GPU, the import runs nvcc to test which ops can be built. Later releases catch the exception.
    if (contains(job_.read_package_file("deepspeed", "git_version_info.py"), "builder.is_compatible("))
      add_problem(user, severity_if_installed, check_cuda_home(job_));
  }

  [[nodiscard]] Findings get_findings() const {
    Findings findings;
    Finding note{.check = "libraries.toolchain", .severity = Severity::note};
    std::vector<std::string> unneeded_users;
    for (const auto& [component, entry] : entries_) {
      const ToolchainProblem& problem = entry.problem;
      if (entry.severity != Severity::note) {
        findings.push_back(
            {.check = "libraries.toolchain",
             .severity = entry.severity,
             .cause = problem.cause,
             .summary = fmt::format("{} would not compile: {}", format_list(entry.users), problem.summary),
             .evidence = problem.evidence,
             .fix = problem.fix});
        continue;
      }
      if (note.evidence.empty()) note.cause = problem.cause;
      note.evidence.push_back(problem.summary);
      for (const std::string& user : entry.users) {
        if (std::ranges::count(unneeded_users, user) == 0) unneeded_users.push_back(user);
      }
    }
    note.summary = fmt::format("{} would not compile; the job is not known to need that", format_list(unneeded_users));
    if (!unneeded_users.empty()) findings.push_back(std::move(note));
    return findings;
  }

 private:
  struct Entry {
    ToolchainProblem problem;
    Severity severity;
    std::vector<std::string> users;  // Those with that severity.
  };

  void add_problem(const std::string& user, Severity severity, const std::optional<ToolchainProblem>& problem) {
    if (!problem) return;
    const Entry new_entry{*problem, std::min(severity, problem->max_severity), {user}};
    Entry& entry = entries_.try_emplace(problem->component, new_entry).first->second;
    if (new_entry.severity > entry.severity) entry = new_entry;
    if (new_entry.severity == entry.severity && entry.users.back() != user) entry.users.push_back(user);
  }

  /// The second directory is that of Triton 2.
  [[nodiscard]] bool has_cuda_triton() const {
    return !job_.find_package_file("triton", "backends/nvidia").empty() ||
           !job_.find_package_file("triton", "third_party/cuda").empty();
  }

  /// Before its first kernel, Triton compiles a C extension module that calls the driver.
  void check_triton_tools(const std::string& user, Severity severity) {
    for (const auto check : {check_c_compiler, check_python_headers, check_triton_libcuda, check_triton_ptxas})
      add_problem(user, severity, check(job_));
  }

  void check_extension_tools(const std::string& user, Severity severity) {
    add_problem(user, severity, check_cxx_compiler(job_, "c++"));
    add_problem(user, severity, check_python_headers(job_));
  }

  const PythonJob& job_;
  std::map<ToolchainProblem::Component, Entry> entries_;
};

}  // namespace

Findings audit_toolchain(const PythonJob& job) {
  ToolchainAudit audit{job};
  audit.check_triton();
  audit.check_torch_compile();
  audit.check_deepspeed();
  audit.check_cpp_extension();
  return audit.get_findings();
}

}  // namespace gpucheck
