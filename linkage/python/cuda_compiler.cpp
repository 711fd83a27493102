#include "linkage/python/cuda_compiler.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.hpp"
#include "linkage/cuda_toolkit.hpp"
#include "linkage/cuda_versions.hpp"
#include "linkage/python/conda_prefix.hpp"
#include "linkage/vendor_versions.hpp"

namespace gpucheck {
namespace {

struct CudaHome {
  std::string path;  // Empty if PyTorch finds none.
  std::string selection_reason;
};

/// Follows _find_cuda_home of torch.utils.cpp_extension.
CudaHome select_cuda_home(const PythonJob& job) {
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const std::string path = job.get_variable(variable); !path.empty())
      return {path, fmt::format("{} is {}", variable, path)};
  }
  if (const std::optional<std::string> nvcc = find_job_executable(job, "nvcc"))
    return {get_parent_directory(get_parent_directory(*nvcc)), "CUDA_HOME is not set, and PATH selects " + *nvcc};
  if (job.auditor.store.files.get_status("/usr/local/cuda").error == 0)
    return {"/usr/local/cuda", "CUDA_HOME is not set, so PyTorch uses /usr/local/cuda"};
  return {"", "CUDA_HOME is not set, PATH has no nvcc, and /usr/local/cuda does not exist"};
}

std::vector<CudaToolkit> list_installed_toolkits(const PythonJob& job) {
  ObjectStore& store = job.auditor.store;
  std::vector<std::string> homes{job.python.prefix, job.python.base_prefix};
  for (const std::string& pattern :
       {std::string{"/usr/local/cuda*"}, std::string{"/opt/cuda*"}, join_path(job.get_variable("HOME"), "cuda-*")})
    std::ranges::move(store.files.expand_glob(store.files.make_absolute(pattern)), std::back_inserter(homes));
  std::vector<CudaToolkit> toolkits;
  for (const std::string& home : homes) {
    if (CudaToolkit toolkit = read_cuda_toolkit(store, home); toolkit.has_headers) toolkits.push_back(toolkit);
  }
  return toolkits;
}

/// Returns the CUDA release that matches PyTorch's, or the first later one that compiles for the target GPUs.
int get_recommended_cuda_version(const PythonJob& job) {
  int version = job.get_torch_cuda_version();
  for (const TargetGpu& gpu : job.auditor.options.target.gpus) {
    if (const int first_version = get_first_cuda_version(gpu.architecture); first_version / 1000 == version / 1000)
      version = std::max(version, first_version);
  }
  return version;
}

std::string format_toolkit_fix(const PythonJob& job) {
  const int version = get_recommended_cuda_version(job);
  const std::string release = format_cuda_version(version);
  // PyTorch passes $CUDA_HOME/include to the C++ compiler, but conda's headers are in another directory.
  const std::string export_conda_headers =
      fmt::format(" && export CPATH=$CUDA_HOME/targets/{}-linux/include${{CPATH:+:$CPATH}}",
                  job.python.platform.starts_with("aarch64") ? "sbsa" : "x86_64");
  for (const CudaToolkit& toolkit : list_installed_toolkits(job)) {
    if (toolkit.version != version) continue;
    const bool has_include = job.auditor.store.files.get_status(toolkit.home + "/include/cuda_runtime_api.h").is_file();
    return "export CUDA_HOME=" + quote_shell_argument(toolkit.home) + (has_include ? "" : export_conda_headers);
  }
  if (version < 12000)
    return fmt::format("install the CUDA {} toolkit, or load its module, and set CUDA_HOME", release);
  const std::optional<CondaPrefix> conda = CondaPrefix::open(job.auditor.store.files, job.python.base_prefix);
  return fmt::format(
      "{2} create -y -p ~/cuda-{0} -c conda-forge cuda-nvcc={0} cuda-libraries-dev={0} && "
      "export CUDA_HOME=~/cuda-{0}{1}  # or another CUDA {0} toolkit",
      release, export_conda_headers, conda ? quote_shell_argument(conda->get_executable()) : "conda");
}

/// Older releases of DeepSpeed accept a different minor version only if their table lists both versions.
bool does_deepspeed_accept_minor_mismatch(const PythonJob& job, int nvcc_version) {
  const std::string source = job.read_package_file("deepspeed", "ops/op_builder/builder.py");
  const std::size_t start = source.find("\ncuda_minor_mismatch_ok");
  if (start == std::string::npos) return true;
  const std::string table = source.substr(start, source.find('}', start) - start);
  return std::ranges::all_of(std::array{nvcc_version, job.get_torch_cuda_version()}, [&table](int version) {
    return contains(table, '"' + format_cuda_version(version) + '"');
  });
}

std::optional<ToolchainProblem> check_nvcc_version(const PythonJob& job, const CudaToolkit& toolkit,
                                                   ExtensionBuilder builder) {
  const int torch_version = job.get_torch_cuda_version();
  if (toolkit.version == 0 || toolkit.version == torch_version) return std::nullopt;
  const bool is_check_skipped = builder == ExtensionBuilder::deepspeed && job.get_variable("DS_SKIP_CUDA_CHECK") == "1";
  const bool is_same_major = toolkit.version / 1000 == torch_version / 1000;
  if (is_same_major && (builder != ExtensionBuilder::deepspeed || is_check_skipped ||
                        does_deepspeed_accept_minor_mismatch(job, toolkit.version)))
    return std::nullopt;
  return ToolchainProblem{
      .component = ToolchainProblem::Component::nvcc,
      .cause = Cause::library_mismatch,
      .summary = fmt::format("nvcc is from CUDA {}, and PyTorch was built for CUDA {}",
                             format_cuda_version(toolkit.version), format_cuda_version(torch_version)),
      .fix = is_same_major ? "export DS_SKIP_CUDA_CHECK=1  # minor releases are compatible; this DeepSpeed predates one"
                           : format_toolkit_fix(job),
      .max_severity = is_check_skipped ? Severity::warn : Severity::fail};
}

/// Returns the architectures that `builder` passes to nvcc.
std::vector<TargetGpu> list_compiled_architectures(const PythonJob& job, ExtensionBuilder builder) {
  const bool is_deepspeed = builder == ExtensionBuilder::deepspeed;
  const bool reads_variable =
      !is_deepspeed || contains(job.read_package_file("deepspeed", "ops/op_builder/builder.py"), "_jit_arch_list");
  const std::string list = reads_variable ? job.get_variable("TORCH_CUDA_ARCH_LIST") : "";
  std::vector<TargetGpu> gpus;
  if (list.empty() || list == "native") {
    gpus = job.auditor.options.target.gpus;
    // PyTorch compiles for no newer architecture than it was built for, and adds PTX.
    for (TargetGpu& gpu : gpus) {
      if (!is_deepspeed)
        gpu.architecture = std::min(gpu.architecture, get_max_architecture(job.get_torch_cuda_version()));
    }
    return gpus;
  }
  for (const std::string_view entry : split_text(list, "; ")) {
    if (const Version capability = find_version_after(entry, "");
        capability.size() == 2 && std::ranges::max(capability) < 100)
      gpus.push_back({fmt::format("{} in TORCH_CUDA_ARCH_LIST", entry), capability[0] * 10 + capability[1]});
  }
  return gpus;
}

ToolchainProblem make_architecture_problem(const char* tool, int cuda_version, const TargetGpu& gpu) {
  return {.component = ToolchainProblem::Component::nvcc,
          .cause = Cause::gpu_architecture,
          .summary = fmt::format("the {} of CUDA {} does not support sm_{} ({})", tool,
                                 format_cuda_version(cuda_version), gpu.architecture, gpu.name)};
}

std::optional<ToolchainProblem> check_nvcc_architectures(const PythonJob& job, const CudaToolkit& toolkit,
                                                         ExtensionBuilder builder) {
  for (const TargetGpu& gpu : list_compiled_architectures(job, builder)) {
    if (can_compile_for(toolkit.version, gpu.architecture)) continue;
    ToolchainProblem problem = make_architecture_problem("nvcc", toolkit.version, gpu);
    const bool is_target = std::ranges::count(job.auditor.options.target.gpus, gpu.name, &TargetGpu::name) != 0;
    problem.fix =
        !is_target ? "unset TORCH_CUDA_ARCH_LIST"
        : can_compile_for(get_recommended_cuda_version(job), gpu.architecture)
            ? format_toolkit_fix(job)
            : fmt::format("use a PyTorch and a toolkit of a CUDA release that supports sm_{}", gpu.architecture);
    return problem;
  }
  return std::nullopt;
}

/// PyTorch passes CC to nvcc as its host compiler. Otherwise nvcc runs NVCC_CCBIN, or else gcc.
std::optional<ToolchainProblem> check_nvcc_host_compiler(const PythonJob& job, const CudaToolkit& toolkit) {
  FileTree& files = job.auditor.store.files;
  const std::string flags = job.get_variable("NVCC_PREPEND_FLAGS") + job.get_variable("NVCC_APPEND_FLAGS");
  if (toolkit.max_gcc_version == 0 || contains(flags, "allow-unsupported-compiler") || contains(flags, "ccbin"))
    return std::nullopt;
  std::string name = "gcc";
  for (const char* variable : {"NVCC_CCBIN", "CC"}) {
    if (!job.get_variable(variable).empty()) name = job.get_variable(variable);
  }
  const std::optional<std::string> compiler = find_job_executable(job, name);
  const int version = compiler ? get_gcc_version(files, *compiler) : 0;
  if (version <= toolkit.max_gcc_version) return std::nullopt;

  int supported_version = toolkit.max_gcc_version;
  constexpr int min_gcc_version = 9;  // PyTorch's headers reject older ones.
  const auto is_installed = [&job](int major) { return find_job_executable(job, fmt::format("g++-{}", major)); };
  while (supported_version >= min_gcc_version && !is_installed(supported_version)) --supported_version;
  const bool needs_install = supported_version < min_gcc_version;
  if (needs_install) supported_version = toolkit.max_gcc_version;
  const std::string selection = fmt::format("export CC=gcc-{0} CXX=g++-{0}", supported_version);
  return ToolchainProblem{
      .component = ToolchainProblem::Component::nvcc_host_compiler,
      .cause = Cause::library_mismatch,
      .summary = fmt::format("nvcc supports GCC {} at most, and its host compiler is GCC {}", toolkit.max_gcc_version,
                             version),
      .evidence = {"the host compiler is " + *compiler},
      .fix = needs_install ? fmt::format("{}  # after installing GCC {}", selection, supported_version) : selection};
}

std::optional<ToolchainProblem> check_toolkit_files(const PythonJob& job, const CudaToolkit& toolkit) {
  if (toolkit.has_headers) return std::nullopt;
  return ToolchainProblem{.component = ToolchainProblem::Component::nvcc,
                          .summary = toolkit.home.empty() ? "no CUDA toolkit was found"
                                     : toolkit.has_nvcc   ? toolkit.home + " has no CUDA headers"
                                                          : toolkit.home + " has no bin/nvcc",
                          .fix = format_toolkit_fix(job)};
}

CudaToolkit read_selected_toolkit(const PythonJob& job, const CudaHome& home) {
  return home.path.empty() ? CudaToolkit{} : read_cuda_toolkit(job.auditor.store, home.path);
}

}  // namespace

std::optional<ToolchainProblem> check_cuda_home(const PythonJob& job) {
  const CudaHome home = select_cuda_home(job);
  const CudaToolkit toolkit = read_selected_toolkit(job, home);
  std::optional<ToolchainProblem> problem = toolkit.has_nvcc ? std::nullopt : check_toolkit_files(job, toolkit);
  if (problem) problem->evidence.push_back(home.selection_reason);
  return problem;
}

std::optional<ToolchainProblem> check_nvcc(const PythonJob& job, ExtensionBuilder builder) {
  // This variable is an arbitrary command line that replaces nvcc.
  if (builder == ExtensionBuilder::cpp_extension && !job.get_variable("PYTORCH_NVCC").empty()) return std::nullopt;
  const CudaHome home = select_cuda_home(job);
  const CudaToolkit toolkit = read_selected_toolkit(job, home);
  std::optional<ToolchainProblem> problem = check_nvcc_version(job, toolkit, builder);
  if (!problem) problem = check_toolkit_files(job, toolkit);
  if (!problem) problem = check_nvcc_architectures(job, toolkit, builder);
  if (!problem) problem = check_nvcc_host_compiler(job, toolkit);
  if (problem) problem->evidence.push_back(home.selection_reason);
  return problem;
}

std::optional<ToolchainProblem> check_triton_ptxas(const PythonJob& job) {
  ObjectStore& store = job.auditor.store;
  for (const TargetGpu& gpu : job.auditor.options.target.gpus) {
    constexpr int blackwell_architecture = 100;  // Every ptxas that Triton bundles supports the earlier ones.
    if (gpu.architecture < blackwell_architecture) continue;
    const std::string blackwell_ptxas = job.find_package_file("triton", "backends/nvidia/bin/ptxas-blackwell");
    const char* variable = blackwell_ptxas.empty() ? "TRITON_PTXAS_PATH" : "TRITON_PTXAS_BLACKWELL_PATH";
    const std::string ptxas =
        find_job_executable(job, job.get_variable(variable))
            .value_or(blackwell_ptxas.empty() ? job.find_package_file("triton", "backends/nvidia/bin/ptxas")
                                              : blackwell_ptxas);
    const int version = ptxas.empty() ? 0 : read_cuda_tool_version(store, ptxas);
    if (can_compile_for(version, gpu.architecture)) continue;
    ToolchainProblem problem = make_architecture_problem("ptxas", version, gpu);
    problem.component = ToolchainProblem::Component::triton;
    problem.evidence = {"Triton runs " + ptxas};
    problem.fix = fmt::format("set {} to the ptxas of CUDA {}, or upgrade PyTorch and Triton", variable,
                              format_cuda_version(get_first_cuda_version(gpu.architecture)));
    return problem;
  }
  return std::nullopt;
}

}  // namespace gpucheck
