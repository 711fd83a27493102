#include "linkage/install_advice.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cerrno>
#include <set>

#include "base/text.hpp"
#include "linkage/cuda_versions.hpp"
#include "linkage/python/dependencies.hpp"
#include "linkage/python/installer.hpp"
#include "linkage/python/matching_release.hpp"

namespace gpucheck {
namespace {

const Distribution* find_owning_distribution(const std::string& path, const PythonEnvironment* python) {
  return python == nullptr ? nullptr : python->find_owner(path);
}

/// Returns the requirement on `name` of `dependent`, or else of the first framework that has one.
std::optional<Requirement> find_framework_requirement(const std::string& name, const Distribution* dependent,
                                                      const PythonEnvironment& python) {
  const std::vector<Dependency> dependencies = list_all_dependencies(python);
  for (const Distribution* package : {dependent, python.find_distribution("torch"), python.find_distribution("jax"),
                                      python.find_distribution("tensorflow")}) {
    if (package == nullptr) continue;
    for (const Dependency* dependency : select_transitive_dependencies(dependencies, *package)) {
      if (dependency->requirement.name == name) return dependency->requirement;
    }
  }
  return std::nullopt;
}

/// Returns whether `missing` has a CUDA library of another major version than the PyTorch that its requester extends.
bool is_built_for_other_torch_cuda(const LoadProblems& missing, int cuda_version, const PythonEnvironment& python) {
  const auto is_torch_library = [](std::string_view needed) { return starts_with_any(needed, {"libtorch", "libc10"}); };
  const Distribution* package = python.find_owner(missing.front().requester.path);
  if (package == nullptr || package->name == "torch" ||
      std::ranges::none_of(missing.front().requester.file->elf->needed, is_torch_library))
    return false;
  const std::vector<std::string> version_files = python.expand_glob("torch/version.py");
  const std::string source =
      version_files.empty() ? "" : python.get_files().read_text_file(version_files.front()).value_or("");
  return !matches_glob(fmt::format("*cuda*= ['\"]{}.*", cuda_version / 1000), source);
}

/// Returns the variant of wheel `name` for `cuda_version`, if the name encodes a CUDA version and the variant exists.
std::string get_wheel_for_cuda(const std::string& name, int cuda_version) {
  const int code = cuda_version / 1000 * 10 + cuda_version % 1000 / 10;
  const auto is_code_in = [code](std::initializer_list<int> codes) { return std::ranges::count(codes, code) != 0; };
  const bool is_cuda_11_2_or_later = code >= 112 && code < 120;  // Sonames did not change after CUDA 11.2.
  if (name.starts_with("mxnet-cu") && (is_cuda_11_2_or_later || is_code_in({90, 92, 100, 101, 102, 110})))
    return fmt::format("mxnet-cu{}", std::min(code, 112));
  if (name.starts_with("nnabla-ext-cuda") && (is_cuda_11_2_or_later || code / 10 == 12 || is_code_in({100, 102, 110})))
    return fmt::format("nnabla-ext-cuda{}", is_cuda_11_2_or_later ? 116 : std::min(code, 120));
  if (name.starts_with("cupy-cuda") && code >= 112) return fmt::format("cupy-cuda{}x", code / 10);
  return {};
}

/// Returns a replacement for `package` that matches an installed CUDA version. Empty if there is none.
std::string find_wheel_for_installed_cuda(const Distribution& package, const LoadProblems& missing,
                                          const LibraryIndex& copies) {
  // cuDNN and NCCL are released separately, so their absence does not imply a wheel for the wrong CUDA version.
  const auto is_toolkit_library = [](const LoadProblem& problem) {
    return find_toolkit_library(problem.library) != nullptr && !problem.library.starts_with("libcudnn") &&
           !problem.library.starts_with("libnccl");
  };
  if (std::ranges::none_of(missing, is_toolkit_library)) return {};
  for (const std::string& runtime : copies.find_other_versions("libcudart.so")) {
    std::string wheel =
        get_wheel_for_cuda(package.name, get_soname_cuda_version(get_file_name(copies.get_real_path(runtime))));
    if (!wheel.empty() && wheel != package.name) return wheel;
  }
  return {};
}

std::string format_missing_cuda_advice(const LoadProblems& missing, int cuda_version, const PythonEnvironment* python) {
  const std::string version = format_cuda_version(cuda_version);
  const auto has_required_wheel = [&](const LoadProblem& problem) {
    const ToolkitLibrary* toolkit_library = find_toolkit_library(problem.library);
    return python != nullptr && toolkit_library != nullptr &&
           find_framework_requirement(toolkit_library->get_wheel_name(cuda_version / 1000), nullptr, *python);
  };
  if (cuda_version < 12000 && !std::ranges::all_of(missing, has_required_wheel)) {
    const auto cudnn =
        std::ranges::find_if(missing, [](const auto& element) { return element.library.starts_with("libcudnn.so."); });
    return fmt::format(
        "conda create -y -p ~/cuda-{0} -c conda-forge cudatoolkit={0}{1} && "
        "export LD_LIBRARY_PATH=${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}$HOME/cuda-{0}/lib",
        version,
        cudnn == missing.end()
            ? ""
            : " " + quote_shell_argument("cudnn=" + cudnn->library.substr(cudnn->library.rfind('.') + 1)));
  }
  if (python == nullptr) return fmt::format("install CUDA {}, or load its module, on every host", cuda_version / 1000);
  std::set<std::string> wheels;
  for (const LoadProblem& problem : missing) {
    const ToolkitLibrary* toolkit_library = find_toolkit_library(problem.library);
    if (toolkit_library == nullptr) continue;
    const std::string name = toolkit_library->get_wheel_name(cuda_version / 1000);
    const std::optional<Requirement> requirement =
        find_framework_requirement(name, python->find_owner(problem.requester.path), *python);
    // From CUDA 13, most wheels have no CUDA version in their name. Their major version is that of the soname.
    const std::string major = problem.library.substr(problem.library.rfind('.') + 1);
    const bool has_cuda_suffix = matches_glob("*-cu1[0-9]", name);
    wheels.insert(requirement                                    ? requirement->format()
                  : has_cuda_suffix || !parse_number<int>(major) ? name
                                                                 : fmt::format("{}=={}.*", name, major));
  }
  return format_install_command(*python, {wheels.begin(), wheels.end()});
}

std::string format_wheel_advice(const Distribution& package, const std::string& replacement_wheel,
                                const std::string& cuda_install_advice, const PythonEnvironment& python) {
  const std::vector<const Distribution*> conflicting_packages = python.find_conflicting_cuda_builds(package);
  if (replacement_wheel.empty())
    return conflicting_packages.empty()
               ? cuda_install_advice
               : format_keep_only_command(package, conflicting_packages, python) + " && " + cuda_install_advice;
  // Uninstalling one conflicting package deletes the shared files, so all of them are uninstalled.
  std::set<std::string> names{package.name};
  for (const Distribution* conflicting_package : conflicting_packages) names.insert(conflicting_package->name);
  return format_uninstall_command(python, {names.begin(), names.end()}) + " && " +
         format_install_command(python, {replacement_wheel});
}

}  // namespace

std::string format_keep_only_command(const Distribution& retained_package,
                                     const std::vector<const Distribution*>& conflicting_packages,
                                     const PythonEnvironment& python) {
  std::vector<std::string> names;
  for (const Distribution* conflicting_package : conflicting_packages) {
    if (conflicting_package->name != retained_package.name) names.push_back(conflicting_package->name);
  }
  if (const std::optional<Requirement> requirement = find_framework_requirement(retained_package.name, nullptr, python);
      requirement && !requirement->accepts(retained_package.version)) {
    return format_uninstall_command(python, names) + " && " +
           format_install_command(python, {requirement->format()}, {.should_skip_dependencies = true});
  }
  return format_uninstall_command(python, names) + " && " + format_reinstall_command(python, retained_package);
}

std::string format_rebuild_advice(const std::string& path, const PythonEnvironment* python) {
  const Distribution* package = find_owning_distribution(path, python);
  if (package == nullptr)
    return fmt::format("rebuild {} in this environment", quote_shell_argument(get_file_name(path)));
  if (const std::optional<std::string> command = format_torch_match_command(*python, *package)) return *command;
  return format_install_command(*python, {package->name},
                                {.should_reinstall = true,
                                 .should_skip_dependencies = true,
                                 .should_build_from_source = true,
                                 .should_isolate_build = package->name == "mpi4py"});
}

std::string format_missing_library_advice(const LoadProblems& missing, const LibraryIndex& copies,
                                          const PythonEnvironment* python) {
  const LoadProblem& first_problem = missing.front();
  for (const ResolvedLibrary& skipped : first_problem.skipped_candidates) {
    if (skipped.file->error == EACCES)
      return fmt::format("chmod a+rX {}  # as its owner", quote_shell_argument(skipped.file->path));
    if (skipped.file->error == ELOOP)
      return fmt::format("remove the symlink {}, and reinstall {}", quote_shell_argument(skipped.path),
                         quote_shell_argument(first_problem.library));
  }
  int cuda_version = 0;
  std::set<std::string> reinstalls;
  for (const LoadProblem& problem : missing) {
    cuda_version = std::max(cuda_version, get_soname_cuda_version(problem.library));
    const Distribution* package = python == nullptr ? nullptr : python->find_missing_file_owner(problem.library);
    if (package != nullptr) reinstalls.insert(format_reinstall_command(*python, *package));
  }
  if (!reinstalls.empty()) return fmt::to_string(fmt::join(reinstalls, " && "));

  if (cuda_version == 0 && find_toolkit_library(first_problem.library) != nullptr) {
    for (const std::string_view needed : first_problem.requester.file->elf->needed) {
      cuda_version = std::max(cuda_version, get_soname_cuda_version(needed));
    }
  }
  if (cuda_version != 0 && python != nullptr && is_built_for_other_torch_cuda(missing, cuda_version, *python))
    return format_rebuild_advice(first_problem.requester.path, python);
  if (cuda_version != 0) {
    const std::string cuda_install_advice = format_missing_cuda_advice(missing, cuda_version, python);
    const Distribution* package = find_owning_distribution(first_problem.requester.path, python);
    return package == nullptr ? cuda_install_advice
                              : format_wheel_advice(*package, find_wheel_for_installed_cuda(*package, missing, copies),
                                                    cuda_install_advice, *python);
  }
  if (is_driver_library(first_problem.library))
    return "install NVIDIA's driver; in a container, start it with --gpus all";
  if (first_problem.library.starts_with("libmpi") || !copies.find_other_versions(first_problem.library).empty()) {
    return fmt::format("install or load the version that provides {}, or else: {}",
                       quote_shell_argument(first_problem.library),
                       format_rebuild_advice(first_problem.requester.path, python));
  }
  const std::string name{get_file_name(first_problem.library)};
  return fmt::format("install the package that provides {0} (apt-file search {0}, or dnf provides {1})",
                     quote_shell_argument(name), quote_shell_argument("*/" + name));
}

std::string format_corrupt_file_advice(const std::string& path, const PythonEnvironment* python) {
  const Distribution* package = find_owning_distribution(path, python);
  if (package != nullptr) return format_reinstall_command(*python, *package);
  return fmt::format("reinstall, rebuild or recopy {}", quote_shell_argument(path));
}

std::string format_mismatch_advice(const LoadProblem& problem, const std::optional<ResolvedLibrary>& faulty_library,
                                   const PythonEnvironment* python) {
  if (!faulty_library) return format_rebuild_advice(problem.requester.path, python);
  const std::string_view soname = get_file_name(faulty_library->name);
  const Distribution* package = find_owning_distribution(faulty_library->path, python);
  if (package != nullptr && python->find_owners(faulty_library->path).size() > 1) {
    const std::vector<const Distribution*> conflicting_packages = python->find_owners(faulty_library->path);
    const auto required_package = std::ranges::find_if(conflicting_packages, [&](const Distribution* owner) {
      return find_framework_requirement(owner->name, python->find_owner(problem.requester.path), *python).has_value();
    });
    const Distribution* overwritten_package = conflicting_packages[conflicting_packages.front() == package ? 1 : 0];
    return format_keep_only_command(
        required_package == conflicting_packages.end() ? *overwritten_package : **required_package,
        conflicting_packages, *python);
  }
  if (const Distribution* requesting_package = find_owning_distribution(problem.requester.path, python);
      package != nullptr && requesting_package != nullptr) {
    if (requesting_package == package) return format_reinstall_command(*python, *package);
    if (const std::optional<Requirement> requirement =
            find_framework_requirement(package->name, requesting_package, *python);
        package->name.starts_with("nvidia-") && requirement && !requirement->accepts(package->version)) {
      return format_install_command(*python, {requirement->format()});
    }
    if (package->name.starts_with("nvidia-")) {
      return fmt::format(
          "{}  # restores the version of {} that it was built with",
          format_install_command(*python, {requesting_package->name + "==" + requesting_package->version}),
          quote_shell_argument(package->name));
    }
  }
  if (soname == "libstdc++.so.6") {
    return "install a newer libstdc++ (conda install -c conda-forge libstdcxx-ng, or the module of the compiler that "
           "built it)";
  }
  if (problem.unresolved_symbols.front().version.starts_with("GLIBC_")) {
    return fmt::format("use a newer base image, or {}", format_rebuild_advice(problem.requester.path, nullptr));
  }
  return format_rebuild_advice(problem.requester.path, python);
}

}  // namespace gpucheck
