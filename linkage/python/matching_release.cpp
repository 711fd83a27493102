#include "linkage/python/matching_release.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "linkage/cuda_versions.hpp"
#include "linkage/python/conda_prefix.hpp"
#include "linkage/python/dependencies.hpp"
#include "linkage/python/installer.hpp"

namespace gpucheck {
namespace {

struct MatchingRelease {
  std::string_view name;
  std::string_view torch_clause;
  std::string_view clause;
};

// From the Requires-Dist of each release. torchcodec declares none, and has a table in its description. The first match
// applies. The newest releases use PyTorch's stable ABI.
constexpr MatchingRelease matching_releases[]{
    {"torchvision", ">2.14.0", ">=0.29.1"},    {"torchvision", "==2.0.0", "==0.15.1"},
    {"torchvision", "==2.0.1", "==0.15.2"},    {"torchaudio", ">=2.11", ">=2.11"},
    {"torchaudio", "==2.0.0", "==2.0.1"},      {"torchaudio", "==2.0.1", "==2.0.2"},
    {"torchcodec", ">=2.11", ">=0.12"},        {"torchcodec", "==2.10.*", "==0.10.*"},
    {"torchcodec", "==2.9.*", "==0.9.*"},      {"torchcodec", "==2.8.*", "==0.7.*"},
    {"torchcodec", "==2.7.*", "==0.5.*"},      {"torchcodec", "==2.6.*", "==0.2.*"},
    {"torchcodec", "==2.5.*", "==0.1.*"},      {"torchcodec", "==2.4.*", "==0.0.3"},
    {"xformers", ">2.10.0", ">=0.0.35"},       {"xformers", "==2.10.0", "==0.0.34"},
    {"xformers", "==2.9.1", "==0.0.33.post2"}, {"xformers", "==2.9.0", "==0.0.33.post1"},
    {"xformers", "==2.8.0", "==0.0.32.post2"}, {"xformers", "==2.7.1", "==0.0.31.post1"},
    {"xformers", "==2.7.0", "==0.0.30"},       {"xformers", "==2.6.0", "==0.0.29.post3"},
    {"xformers", "==2.5.1", "==0.0.29.post1"}, {"xformers", "==2.5.0", "==0.0.28.post2"},
    {"xformers", "==2.4.1", "==0.0.28.post1"}, {"xformers", "==2.4.0", "==0.0.27.post2"},
    {"xformers", "==2.3.1", "==0.0.27"},       {"xformers", "==2.3.0", "==0.0.26.post1"},
    {"xformers", "==2.2.2", "==0.0.25.post1"}, {"xformers", "==2.2.0", "==0.0.24"},
    {"xformers", "==2.1.2", "==0.0.23.post1"}, {"xformers", "==2.1.1", "==0.0.23"},
    {"xformers", "==2.1.0", "==0.0.22.post7"}, {"xformers", "==2.0.1", "==0.0.22"}};

std::string get_public_version(const std::string& version) { return version.substr(0, version.find('+')); }

/// Returns a command that installs the PyTorch that `package` requires, if another is installed.
std::optional<std::string> format_torch_restore_command(const PythonEnvironment& python, const Distribution& package) {
  for (const Dependency& dependency : list_dependencies(python, package)) {
    // Naming `package` also restores its other requirements.
    if (dependency.requirement.name == "torch" && !dependency.is_met())
      return format_install_command(python, {package.name + "==" + package.version, dependency.requirement.format()});
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> find_matching_release(const std::string& name, const std::string& torch_version) {
  // No wheel matches a nightly build or a vendor's snapshot, such as 2.8.0a0+5228986c39.
  const std::optional<PackageVersion> parsed = parse_package_version(torch_version);
  const Version torch = parse_dotted_version(get_public_version(torch_version));
  if (!parsed || parsed->pre || parsed->dev || torch.size() < 3) return std::nullopt;
  for (const MatchingRelease& release : matching_releases) {
    if (release.name == name && VersionClause::parse(release.torch_clause)->accepts(torch_version))
      return name + std::string{release.clause};
  }
  // The other releases of these two were numbered in step with PyTorch's.
  const bool is_torch_1 = torch[0] == 1;
  const std::string patch = is_torch_1 ? "*" : std::to_string(torch[2]);
  if (name == "torchvision") return fmt::format("torchvision==0.{}.{}", torch[1] + (is_torch_1 ? 1 : 15), patch);
  if (name == "torchaudio") return fmt::format("torchaudio=={}.{}.{}", is_torch_1 ? 0 : 2, torch[1], patch);
  return std::nullopt;
}

std::optional<std::string> format_torch_match_command(const PythonEnvironment& python, const Distribution& package) {
  const Distribution* torch = python.find_distribution("torch");
  if (torch == nullptr) return std::nullopt;
  // vLLM pins both PyTorch and torchvision. A fix for torchvision alone would conflict with the one for vLLM.
  for (const Dependency& dependency : list_all_dependencies(python)) {
    if (dependency.installed != &package || dependency.dependent->libraries.empty()) continue;
    if (std::optional<std::string> command = format_torch_restore_command(python, *dependency.dependent))
      return command;
  }
  if (const std::optional<std::string> release = find_matching_release(package.name, torch->version)) {
    // The pin keeps PyTorch. The backend keeps its CUDA version.
    const std::string command = format_install_command(python, {*release, "torch==" + torch->version},
                                                       {.torch_backend = get_torch_backend(*torch)});
    // An installer would keep the same release for another CUDA version.
    const bool is_same_release = parse_requirement(*release)->accepts(package.version);
    return is_same_release ? format_uninstall_command(python, {package.name}) + " && " + command : command;
  }
  return format_torch_restore_command(python, package);
}

std::string format_cuda_build_command(const PythonEnvironment& python, const std::string& requirement) {
  const std::string name = parse_requirement(requirement)->name;
  const Distribution* package = python.find_distribution(name == "jax" ? "jaxlib" : name);
  if (package == nullptr) return format_install_command(python, {requirement}, {.should_reinstall = true});
  const std::string pin = "==" + get_public_version(package->version);
  if (const std::optional<CondaPrefix> conda = CondaPrefix::open(python); conda && conda->is_owner_of(*package))
    return format_install_command(python, {package->name + pin}, {.conda_build = "*cuda*"});

  // The release of a snapshot may not exist.
  const std::optional<PackageVersion> version = parse_package_version(package->version);
  std::vector<std::string> requirements{requirement + (version && !version->pre && !version->dev ? pin : "")};
  for (const Distribution& other : python.get_distributions()) {
    if (name == "torch" && &other != package && get_torch_backend(other) == "cpu")
      requirements.push_back(other.name + "==" + get_public_version(other.version));
  }
  return format_install_command(python, requirements, {.should_reinstall = true});
}

}  // namespace gpucheck
