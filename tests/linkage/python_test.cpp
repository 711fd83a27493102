// Audits virtual environments of the system's Python that contain stub frameworks. Real imports verify the results.
#include "base/text.hpp"
#include "linkage/job_libraries.hpp"
#include "linkage/python/python_source.hpp"
#include "tests/linkage/audit_fixture.hpp"

namespace gpucheck {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

class PythonAuditTest : public AuditFixture {
 protected:
  PythonAuditTest() {
    run_shell("/usr/bin/python3 -m venv --without-pip venv; ln -s $(echo venv/lib/python3*/site-packages) site");
    site = fs::canonical(expand_paths("@/site")).string().replace(0, expand_paths("@/").size(), "@/");
    options.variables["HOME"] = "@/home";
    write_file("site/pip/__init__.py", "");
  }

  /// Builds an importable extension module whose definition has only a name.
  void build_extension(const std::string& path, const std::string& calls, const std::string& flags = "") const {
    const std::string name = fs::path{path}.stem().stem();
    build_library(
        path,
        fmt::format("void* definition[13] = {{(void*)1, 0, 0, 0, 0, \"{0}\"}}; void* PyModuleDef_Init(void*);\n"
                    "void* PyInit_{0}() {{ return PyModuleDef_Init(definition); }} void calls() {{ {1} }}",
                    name, calls),
        flags);
  }
  void write_record(const std::string& distribution, const std::string& rows) const {
    write_file("site/" + distribution + ".dist-info/RECORD", rows);
  }
  [[nodiscard]] bool can_import(const std::string& module, const std::string& setup_command = ":") const {
    return try_run_shell(setup_command + "\nvenv/bin/python -B -c 'import " + module + "'", options.variables)
        .status->is_success();
  }
  /// Uses the layout of the CUDA 12 wheels, in which a RUNPATH locates NCCL.
  void install_torch() const {
    build_library("site/nvidia/nccl/lib/libnccl.so.2", "void ncclCommRegister() {}");
    build_library("site/torch/lib/libc10.so",
                  "void _ZN3c104warnERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE() { "
                  "_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEE5clearEv(); }",
                  "-lstdc++");
    build_library("site/torch/lib/libc10_cuda.so", "");
    build_library("site/torch/lib/libtorch_cuda.so",
                  make_fat_binary_source({"sm_80", "sm_90"}) + "void run() { ncclCommRegister(); }",
                  "site/nvidia/nccl/lib/libnccl.so.2 -Wl,--enable-new-dtags,-rpath,'$ORIGIN/../../nvidia/nccl/lib'");
    build_extension("site/torch/_C.so", "", "site/torch/lib/*.so -Wl,-rpath,'$ORIGIN/lib'");
    write_file("site/torch/__init__.py", "from torch import _C\n");
    write_file("site/torch/version.py", "__version__ = '2.8.0'\r\ncuda: Optional[str] = '12.8'\r\n");
    write_record("nvidia_nccl_cu12-2.27.3", "nvidia/nccl/lib/libnccl.so.2,sha256=a,1\r\n");
  }

  std::string site;
};

TEST_F(PythonAuditTest, MatchesSysPath) {
  run_shell("mkdir -p extra project; mkdir -p $(HOME=@/home /usr/bin/python3 -m site --user-site)");
  write_file("site/project.pth", "# comment\r\nimport os\r\n@/project\r\n/absent\r\n");
  options.variables["PYTHONPATH"] = "@/extra";
  for (const char* with_system : {"false", "true"}) {
    run_shell(fmt::format("sed -i 's/site-packages = .*/site-packages = {}/' venv/pyvenv.cfg", with_system));
    ObjectStore store;
    const PythonEnvironment python{store,
                                   expand_paths("@/venv/bin/python"),
                                   {{"HOME", expand_paths("@/home")}, {"PYTHONPATH", expand_paths("@/extra")}}};
    const char* script =
        "venv/bin/python -c 'import os, sys; [print(p) for p in sys.path if os.path.isdir(p) and not "
        "p.startswith(os.path.dirname(os.__file__))]'";
    EXPECT_EQ(python.path, split_nonempty_lines(try_run_shell(script, options.variables).output));
  }
}

TEST_F(PythonAuditTest, PassesHealthyFrameworkForEachTargetForm) {
  install_torch();
  write_file("train.py", "#!@/venv/bin/python -u\r\n");
  ASSERT_TRUE(can_import("torch"));
  for (const std::string target : {"@/venv", "@/venv/", "@/venv/bin/python", "@/train.py", site.c_str()}) {
    EXPECT_EQ(format_report(target), "") << target;
    EXPECT_THAT(run_audit(target).stack, testing::ElementsAre("PyTorch 2.8.0", "CUDA 12.8", "NCCL 2.27.3")) << target;
  }
  options.target.gpus = {{"RTX 5090", 120}};
  EXPECT_THAT(format_report("@/venv"),
              StartsWith("fail gpu-architecture: PyTorch 2.8.0 has no code for the RTX 5090 (sm_120)"));
  build_library("site/ops/_C.so", make_fat_binary_source({"sm_80"}), "site/torch/lib/libc10.so");
  EXPECT_EQ(run_audit("@/venv").findings.size(), 1);
}

TEST_F(PythonAuditTest, SelectsPythonOnPathOnlyIfFrameworkIsInstalled) {
  const Environment variables{{"PATH", expand_paths("@/venv/bin")}};
  EXPECT_EQ(select_program("", variables), std::nullopt);
  install_torch();
  EXPECT_EQ(select_program("", variables), expand_paths("@/venv/bin/python"));
  EXPECT_EQ(select_program("none", variables), std::nullopt);
  const std::vector<std::string> libraries = find_program_gpu_libraries(expand_paths("@/venv/bin/python"), variables);
  ASSERT_EQ(libraries.size(), 1);
  EXPECT_TRUE(fs::equivalent(libraries[0], expand_paths("@/site/nvidia/nccl/lib/libnccl.so.2")));
}

TEST_F(PythonAuditTest, DetectsClusterModuleThatShadowsWheel) {
  install_torch();
  build_library("module/libnccl.so.2", "");
  options.variables["LD_LIBRARY_PATH"] = "@/module";
  EXPECT_THAT(format_report("@/venv"), AllOf(StartsWith("fail library-mismatch: PyTorch 2.8.0 would not load"),
                                             HasSubstr("(nvidia-nccl-cu12 2.27.3) provides it")));
  EXPECT_FALSE(can_import("torch"));
  EXPECT_TRUE(can_import("torch", run_audit("@/venv").findings.at(0).fix));
}

TEST_F(PythonAuditTest, FindsWheelsThatOverwroteEachOther) {
  install_torch();
  write_record("nvidia_nccl_cu11-2.14.3", "nvidia/nccl/lib/libnccl.so.2,sha256=b,2\n");
  run_shell("touch -d yesterday site/nvidia_nccl_cu12-2.27.3.dist-info");
  const auto has_expected_fix = HasSubstr(
      "uninstall -y nvidia-nccl-cu11 && @/venv/bin/python3 -m pip install --force-reinstall --no-deps "
      "nvidia-nccl-cu12==2.27.3");
  EXPECT_THAT(format_report("@/venv"), AllOf(StartsWith("warn library-mismatch"), has_expected_fix));
  EXPECT_EQ(format_report(site + "/torch/_C.so"), "") << "only the specified file is audited";
  write_record("nvidia_nccl_cu12-2.27.3",
               fmt::format("nvidia/nccl/lib/libnccl.so.2,sha256=a,{}",
                           fs::file_size(expand_paths("@/site/nvidia/nccl/lib/libnccl.so.2"))));
  EXPECT_THAT(format_report("@/venv"), AllOf(StartsWith("note library-mismatch"), has_expected_fix));
  build_library("site/nvidia/nccl/lib/libnccl.so.2", "");
  write_record("nvidia_nccl_cu11-2.14.3",
               fmt::format("nvidia/nccl/lib/libnccl.so.2,sha256=b,{}",
                           fs::file_size(expand_paths("@/site/nvidia/nccl/lib/libnccl.so.2"))));
  EXPECT_THAT(format_report("@/venv"), AllOf(StartsWith("fail library-mismatch"), has_expected_fix));
  EXPECT_EQ(run_audit("@/venv").findings.size(), 1);
}

TEST_F(PythonAuditTest, DetectsWheelThatOverwroteBuildForInstalledCuda) {
  build_library("cuda/libcudart.so.10.2", "");
  build_library("elsewhere/deep/libcudart.so.9.2", "");
  build_library("site/mxnet/libmxnet.so", make_fat_binary_source({"sm_70"}), "elsewhere/deep/libcudart.so.9.2");
  write_file("site/mxnet/__init__.py", "");
  const std::string row =
      fmt::format("mxnet/libmxnet.so,sha256={{}},{}", fs::file_size(expand_paths("@/site/mxnet/libmxnet.so")));
  write_record("mxnet_cu92-1.7.0", fmt::format(fmt::runtime(row), "a"));
  EXPECT_THAT(format_report("@/venv"), AllOf(StartsWith("fail library-missing"), HasSubstr(":}$HOME/cuda-9.2/lib\n")));

  write_record("mxnet_cu102-1.7.0", fmt::format(fmt::runtime(row), "b"));
  run_shell("touch -d yesterday site/mxnet_cu102-1.7.0.dist-info");
  options.variables["LD_LIBRARY_PATH"] = "@/cuda";
  EXPECT_THAT(
      format_report("@/venv"),
      AllOf(StartsWith("fail library-mismatch"),
            HasSubstr("uninstall -y mxnet-cu102 mxnet-cu92 && @/venv/bin/python3 -m pip install mxnet-cu102\n")));
  EXPECT_EQ(run_audit("@/venv").findings.size(), 1);
}

TEST_F(PythonAuditTest, FindsExtensionsBuiltForAnotherPyTorchAbiOrCuda) {
  install_torch();
  write_file("site/ops/__init__.py", "import torch\ntry:\n  from . import _ops\nexcept ImportError:\n  pass\n");
  const std::string torch = "site/torch/lib/libc10.so site/torch/lib/libc10_cuda.so";
  build_extension("site/ops/_ops.so", "_ZN3c104warnERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE();", torch);
  EXPECT_TRUE(can_import("ops._ops"));
  EXPECT_EQ(format_report("@/venv"), "");
  EXPECT_EQ(format_report(site + "/ops/_ops.so"), "");
  build_extension("site/ops/_ops.so", "_ZN3c107removedEv();", torch);
  EXPECT_FALSE(can_import("ops._ops"));
  EXPECT_THAT(format_report("@/venv"),
              StartsWith("fail library-mismatch: ops._ops would not load: _ops.so was built for another PyTorch"));
  build_extension("site/ops/_ops.so", "_ZN3c104warnERKSs();", torch);
  EXPECT_THAT(format_report("@/venv"), HasSubstr("compiled with _GLIBCXX_USE_CXX11_ABI=0, and this PyTorch with 1"));
  build_library("site/ops/libcudart.so.11.0", "");
  build_extension("site/ops/_ops.so", "", torch + " site/ops/libcudart.so.11.0 -Wl,-rpath,'$ORIGIN'");
  EXPECT_THAT(format_report("@/venv"),
              StartsWith("fail library-mismatch: ops was built for CUDA 11, and its PyTorch for CUDA 12.8"));
  write_file("site/torch/version.py", "");
  EXPECT_EQ(format_report("@/venv"), "") << "this PyTorch does not record its CUDA version";
  write_file("site/torch/version.py", "cuda = '11.8'");
  EXPECT_EQ(format_report("@/venv"), "");
  write_file("site/torch/version.py", "cuda = '12.8'");
  build_extension("site/ops/_ops.so", "", "site/torch/lib/libc10.so site/ops/libcudart.so.11.0 -Wl,-rpath,'$ORIGIN'");
  EXPECT_EQ(format_report("@/venv"), "") << "it shares no CUDA object with PyTorch";
}

TEST_F(PythonAuditTest, DistinguishesMainExtensionFromVariants) {
  install_torch();
  const auto build_torch_extension = [this](const std::string& path, const std::string& calls) {
    build_library(path, "void calls() { " + calls + " }", "site/torch/lib/libc10.so");
  };
  write_file("site/addon/__init__.py", "import torch\n");
  for (const std::string release : {"26", "27"})
    build_torch_extension("site/addon/libaddon" + release + ".so", "_ZN3c107removedEv();");
  EXPECT_THAT(format_report("@/venv"), StartsWith("note"));
  EXPECT_EQ(run_audit("@/venv").findings.size(), 1);
  build_torch_extension("site/addon/libaddon28.so", "");
  EXPECT_EQ(format_report("@/venv"), "");

  build_torch_extension("site/addon/kernels.so", "_ZN3c107removedEv();");
  EXPECT_THAT(format_report("@/venv"), StartsWith("note"));
  write_file("site/addon/__init__.py", R"(torch.ops.load_library(path_of("kernels")))");
  EXPECT_THAT(format_report("@/venv"), StartsWith("fail"));

  build_torch_extension("site/addon/_C.so", "_ZN3c107removedEv();");
  write_record("addon-1.0", "addon/_C.so,sha256=a,1\naddon/kernels.so,sha256=a,1\n");
  EXPECT_THAT(format_report("@/venv"), StartsWith("fail library-mismatch: addon's _C.so would not load"));
  EXPECT_EQ(run_audit("@/venv").findings.size(), 1);
}

TEST_F(PythonAuditTest, FindsABuildWithoutCuda) {
  build_extension("site/torch/_C.so", "");
  write_file("site/torch/__init__.py", "");
  write_file("site/torch/version.py", "__version__ = '2.8.0+cpu'\ncuda: Optional[str] = None\n");
  options.no_gpu_severity = Severity::fail;
  EXPECT_THAT(format_report("@/venv"), StartsWith("fail library-mismatch: PyTorch 2.8.0+cpu is a build without CUDA"));
}

TEST_F(PythonAuditTest, FailsExactlyWhenTheImportDoes) {
  build_library("site/tool/libs/libback.so.1", "void back() {}");
  build_extension("site/tool/_core.so", "");
  build_extension("site/tool/_back.so", "back();", "site/tool/libs/libback.so.1");
  write_file("site/tool/inner.py", "from ._back import *\n");
  for (const std::string source : {
           "from . import _core",
           "from . import _core, _back",
           "\xef\xbb\xbf"
           "from . import (\r\n  _core,  # )\r\n  _back as back,\r\n)\r\n",
           "import tool.inner",
           "from ._back import*",
           "from\t.import\t_back",
           "'''\nimport tool._back\n'''",
           "def later():\n  import tool._back",
           "try:\n  from . import _back\nexcept ImportError:\n  _back = None",
           "try:\n  from . import _back\nexcept ImportError as error:\n  raise RuntimeError('broken') from error",
           "import ctypes\nctypes.CDLL(__path__[0] + '/libs/libback.so.1')\nfrom . import _back",
       }) {
    write_file("site/tool/__init__.py", source);
    const Findings findings = run_audit("@/venv").findings;
    EXPECT_EQ(contains_failure(findings), !can_import("tool")) << source;
    EXPECT_EQ(std::ranges::count(findings, Severity::warn, &Finding::severity), 0) << source;
    if (contains_failure(findings)) {
      EXPECT_TRUE(can_import("tool", findings[0].fix)) << findings[0].fix;
    }
  }
}

TEST_F(PythonAuditTest, ReadsSourceFileOnceDespiteSymlinkCycles) {
  build_extension("site/tool/_core.so", "absent();");
  write_file("site/tool/__init__.py", "from . import left, right, ., _core\n");
  run_shell("ln -s . site/tool/left; ln -s . site/tool/right");
  EXPECT_THAT(format_report("@/venv"), StartsWith("fail library-mismatch: tool._core would not load"));
}

TEST_F(PythonAuditTest, OnlyWarnsOfAPackageThatTheJobMayNotUse) {
  build_extension("site/broken.so", "absent();");
  EXPECT_THAT(format_report("@/venv"), StartsWith("fail"));
  options.is_program_inferred = true;
  EXPECT_THAT(format_report("@/venv"), StartsWith("warn"));
  options.modules = {"broken"};
  EXPECT_THAT(format_report("@/venv"), StartsWith("fail"));
}

TEST_F(PythonAuditTest, FindsAPackageForAnotherPythonOnPythonpath) {
  for (const std::string directory : {"site", "cluster"})
    write_file(directory + "/fast/__init__.py", "from . import _core\n");
  build_extension("site/fast/_core.abi3.so", "");
  build_extension("cluster/fast/_core.cpython-36m-x86_64-linux-gnu.so", "");
  options.variables["PYTHONPATH"] = "@/cluster";
  EXPECT_FALSE(can_import("fast"));
  EXPECT_THAT(format_report("@/venv"),
              AllOf(HasSubstr("was built for another Python than 3."), HasSubstr("fix: unset PYTHONPATH\n")));
}

TEST_F(PythonAuditTest, FailsWrongPlatformDeletedOrNonElfModule) {
  build_extension("_core.so", "");
  run_shell("cp _core.so foreign.so; printf '\\26' | dd of=foreign.so bs=1 seek=18 conv=notrunc");  // For IBM Z.
  write_record("fast-1.0", "fast/_core.abi3.so,sha256=a,1\n");
  const std::string tag = "$(venv/bin/python -c 'import sys; print(sys.implementation.cache_tag)')";
  const std::map<std::string, std::string> faults{
      {"cp foreign.so site/fast/_core.abi3.so", "was built for another platform"},
      {"cp _core.so site/fast/_core." + tag + "-s390x-linux-gnu.so", "was built for another platform"},
      {"echo '<html>' >site/fast/_core.so", "is not an ELF file"},
      {":", "--force-reinstall --no-deps fast==1.0"}};
  for (const auto& [fault, expected_text] : faults) {
    write_file("site/fast/__init__.py", "from . import _core\n");
    run_shell("rm -f site/fast/*.so; " + fault);
    EXPECT_FALSE(can_import("fast")) << fault;
    EXPECT_THAT(format_report("@/venv"), AllOf(StartsWith("fail"), HasSubstr(expected_text))) << fault;
    write_file("site/fast/__init__.py", "");
    EXPECT_EQ(format_report("@/venv"), "") << fault;
  }
}

TEST_F(PythonAuditTest, FailsFrameworkWithDeletedCoreModule) {
  install_torch();
  write_record("torch-2.8.0", "torch/_C.so,sha256=a,1\n");
  run_shell("rm site/torch/_C.so");
  EXPECT_FALSE(can_import("torch"));
  EXPECT_THAT(format_report("@/venv"),
              AllOf(StartsWith("fail library-missing: PyTorch 2.8.0"), HasSubstr("torch==2.8.0")));
}

TEST_F(PythonAuditTest, ChecksHorovodAgainstInstalledFramework) {
  install_torch();
  write_file("site/horovod/__init__.py", "");
  write_file("site/horovod/torch/__init__.py", "import torch\nfrom . import mpi_lib_v2\n");
  EXPECT_THAT(format_report("@/venv"), StartsWith("fail library-missing: Horovod was not built for any framework"));
  build_extension("site/horovod/torch/mpi_lib_v2.so", "", "site/torch/lib/libc10.so");
  EXPECT_TRUE(can_import("horovod.torch"));
  EXPECT_EQ(format_report("@/venv"), "");
  build_extension("site/horovod/torch/mpi_lib_v2.so", "_ZN3c107removedEv();", "site/torch/lib/libc10.so");
  EXPECT_THAT(format_report("@/venv"), AllOf(StartsWith("fail"), HasSubstr("was built for another PyTorch")));
}

TEST_F(PythonAuditTest, FailsAPythonhomeWithoutTheStandardLibrary) {
  options.variables["PYTHONHOME"] = "/usr";
  EXPECT_EQ(format_report("@/venv"), "");
  options.variables["PYTHONHOME"] = "@/venv";
  EXPECT_FALSE(can_import("os"));
  EXPECT_EQ(get_verdicts("@/venv"), "fail library-missing libraries.missing");
  EXPECT_TRUE(can_import("os", run_audit("@/venv").findings.at(0).fix));
}

TEST_F(PythonAuditTest, ReportsDanglingInterpreterSymlink) {
  run_shell("ln -sf /absent/python3 venv/bin/python3");
  EXPECT_THAT(format_report("@/venv"),
              StartsWith("fail library-missing: @/venv/bin/python3 resolves to /absent, which does not exist"));
}

TEST_F(PythonAuditTest, SetsMissingGpuCodeSeverityByPackageRole) {
  install_torch();
  options.target = {{{"H100", 90}}, {{"535.54.03"}}};
  EXPECT_EQ(get_verdicts("@/venv"), "note driver libraries.driver");
  options.target.drivers.clear();
  const auto install_extension = [this](const std::string& flags) {
    build_library("site/ops/_ops.so", make_fat_binary_source({"sm_70"}) + "void PyInit__ops() {}", flags);
  };
  install_extension("");
  EXPECT_EQ(get_verdicts("@/venv"), "note gpu-architecture libraries.gpu-code");
  install_extension("site/torch/lib/libc10.so");
  EXPECT_EQ(get_verdicts("@/venv"), "warn gpu-architecture libraries.gpu-code");
  options.modules = {"ops"};
  EXPECT_EQ(get_verdicts("@/venv"), "fail gpu-architecture libraries.gpu-code");
  build_extension("site/ops/_core.so", "absent();");
  write_file("site/ops/__init__.py", "from . import _core\n");
  EXPECT_EQ(get_verdicts("@/venv"), "fail library-mismatch libraries.mismatch");
}

TEST_F(PythonAuditTest, ExcludesUnrequestedPackagesFromStack) {
  build_library("site/tool/libcudart.so.11.0", "");
  build_extension("site/tool/_core.so", "", "site/tool/libcudart.so.11.0 -Wl,-rpath,'$ORIGIN'");
  EXPECT_THAT(run_audit("@/venv").stack, testing::IsEmpty());
}

TEST_F(PythonAuditTest, OnlyNotesCpuOnlyFrameworkIfAnotherHasCuda) {
  write_file("site/tensorflow/__init__.py", "");
  EXPECT_EQ(get_verdicts("@/venv"), "warn library-mismatch libraries.cpu-only");
  install_torch();
  EXPECT_EQ(get_verdicts("@/venv"), "note library-mismatch libraries.cpu-only");
}

TEST_F(PythonAuditTest, SkipsCompatibilityCheckIfFrameworkCannotUseGpu) {
  options.target.drivers = {{"535.54.03"}};
  write_file("site/jaxlib/__init__.py", "");
  build_library("site/jax_plugins/xla_cuda13/xla_cuda_plugin.so", "void start() { absent(); }");
  EXPECT_EQ(get_verdicts("@/venv"), "warn library-mismatch libraries.mismatch");
  build_extension("site/jaxlib/_jax.so", "absent();");
  EXPECT_EQ(get_verdicts("@/venv"), "fail library-mismatch libraries.mismatch");
}

TEST_F(PythonAuditTest, SuggestsNoFixThatRemovesPackageFromPath) {
  options.variables["PYTHONPATH"] = "@/cluster";
  for (const std::string package : {"torch", "tool"}) {
    run_shell("rm -rf cluster");
    write_file("cluster/" + package + "/__init__.py", "from . import _C\n");
    build_extension("cluster/" + package + "/_C.so", "absent();");
    EXPECT_THAT(format_report("@/venv"), AllOf(StartsWith("fail"), testing::Not(HasSubstr("PYTHONPATH"))));
  }
}

TEST_F(PythonAuditTest, SetsUnreadableDirectorySeverityByDepth) {
  write_file("site/tool/__init__.py", "");
  write_file("site/tool/data/data.txt", "");
  for (const auto& [directory, severity] :
       {std::pair{"site/tool/data", "warn"}, {"site/tool", "fail"}, {"site/", "fail"}}) {
    run_shell(fmt::format("chmod 0 {}", directory));
    EXPECT_EQ((UnprivilegedScope{}, get_verdicts("@/venv")),
              fmt::format("{} library-missing libraries.unreadable", severity))
        << directory;
    run_shell(fmt::format("chmod 755 {}", directory));
  }
}

TEST_F(PythonAuditTest, NotesOptionalModuleFailureAndWarnsIfCorrupt) {
  build_extension("site/torchao/_C.so", "absent();");
  write_file("site/torchao/__init__.py", "from . import _C\n");
  EXPECT_EQ(get_verdicts("@/venv"), "note library-mismatch libraries.optional");
  run_shell("mv site/torchao site/tool");
  build_extension("site/tool/_C.so", "");
  run_shell("head -c 500 site/tool/_C.so >site/tool/_extra.so");
  EXPECT_EQ(get_verdicts("@/venv"), "warn library-missing libraries.damaged");
}

TEST_F(PythonAuditTest, WarnsOfOlderCudnnSublibrary) {
  if (!is_x86_64) GTEST_SKIP();
  install_two_cudnn_versions("site/nvidia/cudnn/lib");
  build_extension("site/torch/_C.so", "", "site/nvidia/cudnn/lib/libcudnn.so.9 -Wl,-rpath,@/site/nvidia/cudnn/lib");
  write_file("site/torch/__init__.py", "");
  write_file("site/torch/version.py", "cuda = '12.8'");
  options.variables["LD_LIBRARY_PATH"] = "@/old";
  EXPECT_EQ(get_verdicts("@/venv"), "warn library-mismatch libraries.mismatch");
}

}  // namespace
}  // namespace gpucheck
