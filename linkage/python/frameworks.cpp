#include "linkage/python/frameworks.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/text.hpp"
#include "linkage/cuda_versions.hpp"
#include "linkage/gpu_code.hpp"
#include "linkage/vendor_versions.hpp"

namespace gpucheck {

/// The operations from which framework imports are simulated. After a required load fails, later loads are no-ops.
class ImportSimulator {
 public:
  using Scope = LoaderModel::Scope;

  ObjectStore& store;
  const PythonEnvironment& python;
  const LoaderSettings& settings;
  std::string directory;
  ImportSimulation simulation;

  [[nodiscard]] bool has_path(const std::string& path) const { return store.files.get_status(path).error != ENOENT; }
  [[nodiscard]] std::string read_package_file(std::string_view file) const {
    return store.files.read_text_file(join_path(directory, file)).value_or("");
  }
  /// Returns a copy, because later loads invalidate pointers into the process.
  [[nodiscard]] std::optional<ResolvedLibrary> find_loaded_object(const std::string& pattern) const {
    const ResolvedLibrary* found = simulation.process.find_matching_object(pattern);
    return found == nullptr ? std::nullopt : std::optional{*found};
  }

  void require_library(const std::string& name, Scope scope = Scope::local,
                       const std::optional<ResolvedLibrary>& caller = {}) {
    if (simulation.problems.empty())
      simulation.problems = simulation.process.open_library(name, scope, caller ? &*caller : nullptr);
  }
  bool try_open_library(const std::string& name, const std::optional<ResolvedLibrary>& caller = {}) {
    return simulation.problems.empty() &&
           simulation.process.open_library(name, Scope::local, caller ? &*caller : nullptr).empty();
  }
  /// Loads the first extension module in `stems` that exists. Otherwise reports one that was deleted or is for another
  /// Python.
  void require_module(const std::vector<std::string>& stems) {
    for (const std::string& stem : stems) {
      if (const std::optional<std::string> file = python.find_extension_module(stem)) return require_library(*file);
    }
    for (const std::string& stem : stems) {
      for (const std::string& file : store.files.expand_glob(stem + ".cpython-*.so")) {
        if (simulation.problems.empty())
          simulation.problems = {make_python_mismatch_problem(store, python, simulation.process, file)};
      }
      for (const std::string& file : python.find_deleted_libraries(stem + ".")) require_library(file);
    }
  }
  /// Loads ctypes, whose RPATH applies to the libraries that it opens.
  std::optional<ResolvedLibrary> load_ctypes() {
    if (const std::optional<std::string> file = python.find_standard_extension("_ctypes")) require_library(*file);
    return find_loaded_object("_ctypes.*");
  }

  /// Opens the copy of `toolkit_library` in NVIDIA's wheel by path.
  bool open_wheel_library(const ToolkitLibrary& toolkit_library) {
    const std::string file = fmt::format("{}.so.*[0-9]", toolkit_library.stem);
    for (const std::string& site : python.path) {
      for (const std::string& wheel :
           {std::string{toolkit_library.directory}, fmt::format("cu{}", simulation.cuda_version / 1000)}) {
        const std::vector<std::string> found =
            store.files.expand_glob(fmt::format("{}/nvidia/{}/lib/{}", site, wheel, file));
        if (!found.empty()) return try_open_library(found.front());
      }
    }
    return false;
  }
  /// Opens `sonames`, without which the framework falls back to the CPU.
  void require_for_gpu(const std::vector<std::string>& sonames, const std::optional<ResolvedLibrary>& caller) {
    for (const std::string& soname : sonames) {
      if (!simulation.problems.empty()) return;
      std::ranges::move(simulation.process.open_library(soname, Scope::local, caller ? &*caller : nullptr),
                        std::back_inserter(simulation.gpu_problems));
    }
  }
  [[nodiscard]] std::vector<std::string> get_sonames(std::initializer_list<std::string_view> stems) const {
    std::vector<std::string> names;
    for (const std::string_view stem : stems)
      names.push_back(find_toolkit_library(stem)->get_soname(simulation.cuda_version / 1000));
    return names;
  }
  void set_cuda_version(int cuda_version) {
    simulation.has_cuda = true;
    simulation.cuda_version = cuda_version;
  }
};

namespace {

/// Returns the quoted text after `key` on the same line, as in `cuda: Optional[str] = '12.8'`. Empty for None.
std::string find_quoted_value(std::string_view text, std::string_view key) {
  const std::size_t start = text.find(key);
  if (start == std::string_view::npos) return {};
  text.remove_prefix(start + key.size());
  const std::vector<std::string_view> parts = split_text(text.substr(0, text.find('\n')), "'\"");
  return parts.size() > 2 ? std::string{parts[1]} : "";
}

/// Returns 12000 for "jax_plugins/xla_cuda12" or "cupy-cuda12x".
int parse_cuda_version_in_name(std::string_view name) {
  const std::size_t start = name.rfind("cuda");
  return start == std::string_view::npos ? 0 : parse_cuda_version(name.substr(start + 4, 2));
}

void simulate_torch_import(ImportSimulator& simulator) {
  const std::string versions = "\n" + simulator.read_package_file("version.py");
  simulator.simulation.version = find_quoted_value(versions, "\n__version__");
  if (const int cuda = parse_cuda_version(find_quoted_value(versions, "\ncuda"))) simulator.set_cuda_version(cuda);
  simulator.simulation.has_cuda |= simulator.has_path(simulator.directory + "/lib/libtorch_cuda.so");
  simulator.load_ctypes();

  const std::string global_deps = simulator.directory + "/lib/libtorch_global_deps.so";
  for (const std::string& deleted_library : simulator.python.find_deleted_libraries(global_deps))
    simulator.require_library(deleted_library);
  if (simulator.has_path(global_deps) && simulator.simulation.problems.empty()) {
    // PyTorch 1.13 and later fall back to opening the wheels' libraries by path. From about 2.9, it always opens them.
    const std::string source = simulator.read_package_file("__init__.py");
    const bool is_loaded =
        simulator.simulation.process.open_library(global_deps, ImportSimulator::Scope::global).empty();
    const bool is_preload_optional = contains(source, " _preload_cuda_deps(required=False)");
    const bool should_preload = is_loaded ? (is_preload_optional || contains(source, " _preload_cuda_deps()\n")) &&
                                                simulator.find_loaded_object("libcudart.so*")
                                          : contains(source, "_preload_cuda_deps");
    for (const ToolkitLibrary& toolkit_library : get_toolkit_libraries()) {
      if (should_preload && !simulator.open_wheel_library(toolkit_library) && is_loaded && !is_preload_optional) break;
    }
    simulator.require_library(global_deps, ImportSimulator::Scope::global);
  }
  simulator.require_module({simulator.directory + "/_C"});
}

void simulate_jax_import(ImportSimulator& simulator) {
  simulator.simulation.version = find_quoted_value(simulator.read_package_file("version.py"), "\n_release_version");
  simulator.require_module({simulator.directory + "/_jax", simulator.directory + "/xla_extension"});
  const std::vector<std::string> plugins = simulator.python.expand_glob("jax_plugins/xla_cuda*/xla_cuda_plugin.so");
  simulator.simulation.has_cuda =
      simulator.python.find_extension_module(simulator.directory + "/cuda/_solver").has_value();  // Before 0.4.20.
  if (plugins.empty()) return;

  const std::string plugin_directory = get_parent_directory(plugins.back());
  simulator.set_cuda_version(parse_cuda_version_in_name(plugin_directory));
  if (contains(simulator.store.files.read_text_file(plugin_directory + "/__init__.py").value_or(""),
               "_load_nvidia_libraries")) {
    for (const ToolkitLibrary& toolkit_library : get_toolkit_libraries()) simulator.open_wheel_library(toolkit_library);
  }
  simulator.require_for_gpu({plugins.back()}, {});
  // This module queries each library's version, and JAX disables the GPU if a library is missing.
  for (const std::string& version_module : simulator.python.expand_glob(
           fmt::format("jax_cuda{}_plugin/_versions.so", simulator.simulation.cuda_version / 1000))) {
    simulator.require_for_gpu({version_module}, {});
    simulator.require_for_gpu(simulator.get_sonames({"libcudart", "libcudnn", "libcufft", "libcupti", "libcublas",
                                                     "libcusparse", "libcusolver"}),
                              simulator.find_loaded_object("_versions.so"));
  }
  simulator.try_open_library("libnccl.so.2", simulator.find_loaded_object("xla_cuda_plugin.so"));
}

void simulate_tensorflow_import(ImportSimulator& simulator) {
  simulator.require_module({simulator.directory + "/python/_pywrap_tensorflow_internal"});
  const std::string build = simulator.read_package_file("python/platform/build_info.py");
  simulator.simulation.has_cuda = contains(build, "'is_cuda_build', True") || contains(build, "'is_cuda_build': True");
  const std::optional<ResolvedLibrary> framework = simulator.find_loaded_object("libtensorflow_framework.so*");
  if (!simulator.simulation.has_cuda || !framework) return;

  int cuda_version = parse_cuda_version(find_quoted_value(build, "'cuda_version'"));
  if (cuda_version == 0)
    cuda_version =
        get_min_compatible_cuda(detect_fat_binary_cuda_version(framework->file->elf->get_section(".nv_fatbin")));
  simulator.set_cuda_version(cuda_version);
  if (cuda_version < 11020) return;  // Before CUDA 11.2, sonames changed with each release.
  std::vector<std::string> sonames =
      simulator.get_sonames({"libcudart", "libcublas", "libcublasLt", "libcufft", "libcusolver", "libcusparse"});
  const Version cudnn = parse_dotted_version(find_quoted_value(build, "'cudnn_version'"));
  sonames.push_back(cudnn.empty() ? simulator.get_sonames({"libcudnn"}).front()
                                  : fmt::format("libcudnn.so.{}", cudnn[0]));
  simulator.require_for_gpu(sonames, framework);
  simulator.try_open_library("libnccl.so.2", framework);
}

void simulate_mxnet_import(ImportSimulator& simulator) {
  simulator.load_ctypes();
  const std::string library = find_env_variable(simulator.settings.variables, "MXNET_LIBRARY_PATH")
                                  .value_or(simulator.directory + "/libmxnet.so");
  const ObjectFile& file = simulator.store.open_object(library);
  // If the wheel has no libmxnet.so, MXNet searches many other directories, so CUDA support is assumed.
  simulator.simulation.has_cuda = !file.elf || !file.elf->get_section(".nv_fatbin").empty();
  if (simulator.has_path(library)) simulator.require_library(library);
}

void simulate_nnabla_import(ImportSimulator& simulator) {
  simulator.require_module({simulator.directory + "/_init"});
  for (const std::string& directory : simulator.python.expand_glob("nnabla_ext/cuda")) {
    simulator.simulation.has_cuda = true;
    // nnabla parses the missing soname from the loader's error, opens its bundled copy, and retries.
    const std::vector<std::string> bundled_libraries = simulator.store.files.expand_glob(directory + "/lib*.so*");
    for (std::size_t round = 0; round < bundled_libraries.size(); ++round) {
      if (const auto module = simulator.python.find_extension_module(directory + "/init");
          !module || simulator.try_open_library(*module))
        break;
      for (const std::string& library : bundled_libraries) simulator.try_open_library(library);
    }
    simulator.require_module({directory + "/init"});
    simulator.require_module({get_parent_directory(directory) + "/cudnn/init"});
    simulator.try_open_library("libnccl.so.2", simulator.find_loaded_object("libnnabla_cuda*"));
    break;
  }
}

void simulate_cupy_import(ImportSimulator& simulator) {
  simulator.simulation.has_cuda = true;
  for (const std::string& record : simulator.python.expand_glob("cupy_cuda*.dist-info"))
    simulator.set_cuda_version(parse_cuda_version_in_name(record));
  // CuPy 14 and later search for libraries in wheels, then under CUDA_HOME or CUDA_PATH, then through the loader.
  const bool has_pathfinder = !simulator.python.expand_glob("cuda/pathfinder").empty();
  for (const std::string_view stem : {"libnvrtc", "libcublasLt", "libcublas"}) {
    if (!has_pathfinder || simulator.open_wheel_library(*find_toolkit_library(stem))) continue;
    for (const char* name : {"CUDA_HOME", "CUDA_PATH"}) {
      const std::string root = find_env_variable(simulator.settings.variables, name).value_or("/usr/local/cuda");
      for (const char* lib : {"lib64", "lib"})
        simulator.try_open_library(fmt::format("{}/{}/{}", root, lib, simulator.get_sonames({stem})[0]));
    }
  }
  simulator.require_module({simulator.directory + "/_core/core", simulator.directory + "/core/core"});
  // Every kernel is compiled at run time.
  if (simulator.simulation.cuda_version >= 12000)
    simulator.require_for_gpu(simulator.get_sonames({"libnvrtc", "libcublas"}), simulator.find_loaded_object("core.*"));
  simulator.try_open_library("libnccl.so.2");
}

void simulate_horovod_import(ImportSimulator& simulator) {
  const std::string package_directory = simulator.directory;
  for (const char* name : {"torch", "tensorflow", "mxnet"}) {
    const std::optional<PythonPackage> framework = simulator.python.find_package(name);
    const std::vector<std::string> modules =
        simulator.store.files.expand_glob(fmt::format("{}/{}/mpi_lib*.so", package_directory, name));
    if (!framework || modules.empty()) continue;
    simulator.directory = framework->paths.front();
    find_framework(name)->simulate_import(simulator);
    simulator.require_module({get_module_stem(modules.front())});
  }
  simulator.simulation.version.clear();
  simulator.simulation.gpu_problems.clear();
}

void simulate_mpi4py_import(ImportSimulator& simulator) {
  const std::string stem = simulator.directory + "/MPI";
  if (!simulator.python.find_extension_module(stem + ".openmpi") &&
      !simulator.python.find_extension_module(stem + ".mpich")) {
    return simulator.require_module({stem});
  }
  // The wheel has a module for each ABI. mpi4py opens the first MPI library that it finds and imports the matching
  // module.
  const std::optional<ResolvedLibrary> ctypes = simulator.load_ctypes();
  std::vector<std::string> search_paths;
  for (const std::string& prefix : {simulator.python.prefix, simulator.python.base_prefix}) {
    if (prefix != "/usr") search_paths.push_back(prefix + "/lib");
  }
  search_paths.emplace_back();
  if (const std::optional<std::string> configured_paths =
          find_env_variable(simulator.settings.variables, "MPI4PY_LIBMPI")) {
    const std::vector<std::string_view> entries = split_text(*configured_paths, ":");
    search_paths.assign(entries.begin(), entries.end());
  }
  std::optional<std::string> abi = find_env_variable(simulator.settings.variables, "MPI4PY_MPIABI");
  for (const std::string& search_path : search_paths) {
    for (const char* name : {"libmpi.so", "libmpi.so.12", "libmpi.so.40"}) {
      const std::string library = !search_path.empty() && simulator.store.files.get_status(search_path).is_file()
                                      ? search_path
                                      : join_path(search_path, name);
      if (abi || !simulator.try_open_library(library, ctypes)) continue;
      abi = simulator.simulation.process.find_object(library)->file->elf->defines_symbol("ompi_mpi_comm_self")
                ? "openmpi"
                : "mpich";
    }
  }
  simulator.require_module({stem + (to_lower_case(abi.value_or("open")).starts_with("open") ? ".openmpi" : ".mpich")});
}

}  // namespace

LoadProblem make_python_mismatch_problem(ObjectStore& store, const PythonEnvironment& python,
                                         const LoaderModel& process, const std::string& file) {
  const std::optional<ElfObject>& module = store.open_object(file).elf;
  const bool is_other_platform = (module && module->machine != process.get_objects().front().file->elf->machine) ||
                                 !contains(get_file_name(file), python.platform);
  return {.kind = LoadProblem::Kind::incompatible,
          .library = file,
          .requester = process.get_objects().front(),
          .selected = ResolvedLibrary{.name = file, .path = file, .file = &store.open_object(file)},
          .invalid_reason = is_other_platform ? "was built for another platform than " + python.platform
                                              : "was built for another Python than " + python.version};
}

void open_cudnn_sublibraries(ObjectStore& store, ImportSimulation& simulation, const std::string& package_directory) {
  const ResolvedLibrary* found = simulation.process.find_matching_object("libcudnn.so.[89]");
  if (found == nullptr || !simulation.problems.empty()) return;
  const ResolvedLibrary cudnn = *found;
  const bool is_cudnn_8 = cudnn.file->elf->soname.ends_with('8');
  std::vector<std::string_view> sublibraries{
      "graph", "ops", "cnn", "heuristic", "engines_precompiled", "engines_runtime_compiled"};
  if (is_cudnn_8) sublibraries = {"ops_infer", "cnn_infer", "ops_train", "cnn_train"};
  const auto get_sublibrary_soname = [is_cudnn_8](std::string_view sublibrary) {
    return fmt::format("libcudnn_{}.so.{}", sublibrary, is_cudnn_8 ? 8 : 9);
  };
  for (const std::string_view sublibrary : sublibraries) {
    // A monolithic build references no sublibraries.
    if (!contains(cudnn.file->elf->get_section(".rodata"), "libcudnn_") || !simulation.problems.empty()) return;
    simulation.problems =
        simulation.process.open_library(get_sublibrary_soname(sublibrary), LoaderModel::Scope::local, &cudnn);
    // Without a driver, the job fails before it opens the sublibraries.
    if (std::ranges::any_of(simulation.problems, is_driver_library, &LoadProblem::library))
      return simulation.problems.clear();
  }

  const ResolvedLibrary* base = simulation.process.find_object(get_sublibrary_soname(sublibraries.front()));
  const ObjectFile& installed_library =
      store.open_object(join_path(package_directory.empty() ? get_parent_directory(cudnn.path) : package_directory,
                                  get_sublibrary_soname(sublibraries.front())));
  if (base == nullptr || !installed_library.elf) return;
  const auto version = read_cudnn_version(*base->file->elf);
  const auto installed_version = read_cudnn_version(*installed_library.elf);
  if (!version || !installed_version || *version >= *installed_version) return;
  simulation.deferred_problems.push_back(
      {.kind = LoadProblem::Kind::incompatible,
       .library = base->name,
       .requester = cudnn,
       .selected = *base,
       .invalid_reason = fmt::format("is cuDNN {}, older than the {} that was installed for the job",
                                     fmt::join(*version, "."), fmt::join(*installed_version, "."))});
}

std::span<const Framework> get_frameworks() {
  static const std::vector<Framework> known_frameworks{
      {"torch", "PyTorch", "torch", simulate_torch_import, true},
      {"jaxlib", "JAX", "jax[cuda12]", simulate_jax_import},
      {"tensorflow", "TensorFlow", "tensorflow[and-cuda]", simulate_tensorflow_import},
      {"mxnet", "MXNet", "mxnet-cu117", simulate_mxnet_import, true},
      {"nnabla", "nnabla", "nnabla-ext-cuda120", simulate_nnabla_import},
      {"cupy", "CuPy", "cupy-cuda12x", simulate_cupy_import},
      {"horovod", "Horovod", "", simulate_horovod_import},
      {"mpi4py", "mpi4py", "", simulate_mpi4py_import, true},
  };
  return known_frameworks;
}

const Framework* find_framework(std::string_view package) {
  const std::span<const Framework> known_frameworks = get_frameworks();
  const auto found = std::ranges::find(known_frameworks, package == "jax" ? "jaxlib" : package, &Framework::package);
  return found == known_frameworks.end() ? nullptr : &*found;
}

std::optional<ImportSimulation> import_framework(ObjectStore& store, const PythonEnvironment& python,
                                                 const LoaderSettings& settings, const Framework& framework) {
  const std::optional<PythonPackage> package = python.find_package(framework.package);
  // An uninstall can leave empty package directories.
  if (!package || !store.files.get_status(package->paths.front() + "/__init__.py").is_file()) return std::nullopt;
  ImportSimulator simulator{
      store, python, settings, package->paths.front(), {LoaderModel{store, settings, python.interpreter}}};
  simulator.simulation.problems = simulator.simulation.process.get_startup_problems();
  framework.simulate_import(simulator);
  const std::vector<std::string> cudnn_directories = python.expand_glob("nvidia/cudnn/lib");
  open_cudnn_sublibraries(store, simulator.simulation, cudnn_directories.empty() ? "" : cudnn_directories.front());
  return std::move(simulator.simulation);
}

}  // namespace gpucheck
