// Run-time compilation, on stub packages and tools. scripts/test-toolchains runs the real ones.
#include <random>

#include "linkage/python/import_trial.hpp"
#include "linkage/python/job_source.hpp"
#include "tests/linkage/stub_environment.hpp"

namespace gpucheck {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

constexpr const char* toolchain_note = "note library-missing libraries.toolchain";
constexpr const char* toolchain_warning = "warn library-missing libraries.toolchain";
constexpr const char* missing_tool_failure = "fail library-missing libraries.toolchain";
constexpr const char* mismatched_tool_failure = "fail library-mismatch libraries.toolchain";

class ToolchainTest : public StubEnvironmentFixture {
 protected:
  ToolchainTest() {
    for (const char* path : {"site/torch/_inductor/__init__.py", "site/torch/utils/cpp_extension.py",
                             "site/triton/__init__.py", "env/include/python3.11/Python.h"})
      write_file(path, "");
    set_triton_libraries("['libcuda.so.1']");
    run_shell("mkdir bin; cd bin; touch gcc g++ c++ ninja; chmod +x *");
    install_toolkit("cuda", "12.8");
    options.variables["CUDA_HOME"] = "@/cuda";
  }

  void set_triton_libraries(const std::string& list) const {
    write_file("site/triton/backends/nvidia/driver.py",
               "libraries = " + list + "\n# knobs.nvidia.libcuda_path /sbin/ldconfig LD_LIBRARY_PATH\n");
  }
  void build_cuda_tool(const std::string& path, const std::string& version) const {
    build_library(path,
                  fmt::format("const char banner[] = \"Cuda compilation tools, release {0}, V{0}.93\";", version));
  }
  void install_toolkit(const std::string& home, const std::string& version) const {
    build_cuda_tool(home + "/bin/nvcc", version);
    write_file(home + "/include/cuda_runtime_api.h", "#define CUDART_VERSION  12040\n");
    write_file(home + "/include/crt/host_config.h", "#if __GNUC__ > 12\n");
  }
  void install_deepspeed(const std::string& is_prebuilt = "False") const {
    write_file("site/deepspeed/__init__.py", "");
    write_file("site/deepspeed/ops/op_builder/builder.py", "\ncuda_minor_mismatch_ok = {12: [\"12.4\", \"12.8\"]}\n");
    write_file("site/deepspeed/git_version_info.py", "op_compatible = builder.is_compatible()\n");
    write_file("site/deepspeed/git_version_info_installed.py",
               "installed_ops={'fused_adam': " + is_prebuilt + "}\ntorch_info={'bf16_support': True}\n");
  }
  [[nodiscard]] std::string get_script_verdicts(const std::string& source) const {
    write_file("job/train.py", "#!@/env/bin/python\n" + source);
    return get_verdicts("@/job/train.py");
  }
};

TEST_F(ToolchainTest, PassesCompleteToolchain) {
  install_deepspeed();
  options.modules = {"triton", "deepspeed", "torch.utils.cpp_extension", "torch._inductor"};
  options.target.gpus = {{"H100", 90}};
  EXPECT_EQ(format_report("@/env"), "");
}

TEST_F(ToolchainTest, GivesRuntimeImageOneNote) {
  run_shell("rm -r bin/* cuda env/include");
  EXPECT_EQ(get_verdicts("@/env"), toolchain_note);
  EXPECT_EQ(get_script_verdicts("import torch  # torch.compile(model)\nprint('import triton')\ntorch.compiler.reset()"),
            toolchain_note);
}

TEST_F(ToolchainTest, DerivesSeverityFromUse) {
  run_shell("rm bin/gcc");
  EXPECT_EQ(get_script_verdicts("import triton.language as tl"), missing_tool_failure);
  EXPECT_EQ(get_script_verdicts("def main():\r\n\tmodel = torch.compile(model)\r\n"), missing_tool_failure);
  EXPECT_EQ(get_script_verdicts("if __name__ == '__main__':\n  f(torch_compile=True)"), missing_tool_failure);
  EXPECT_EQ(get_script_verdicts("if x:\n  pass\n@torch.compile\ndef f(): pass"), missing_tool_failure);
  EXPECT_EQ(get_script_verdicts("if args.compile:\n  with x:\n    model = torch.compile(model)"), toolchain_warning);
  EXPECT_EQ(get_script_verdicts("torch.compile(model, backend='eager')"), toolchain_warning);
  EXPECT_EQ(get_script_verdicts("try:\n  import triton\nexcept ImportError:\n  pass"), toolchain_warning);

  write_file("job/model/__init__.py", "from . import kernels\n");
  write_file("job/model/kernels.py", "import model\nimport triton\n");
  EXPECT_EQ(get_script_verdicts("from model import Net"), missing_tool_failure);
  EXPECT_EQ(get_script_verdicts("if x:\n  import model"), toolchain_warning);
  EXPECT_EQ(get_script_verdicts("import tritonclient"), toolchain_note);
  options.variables["TORCHDYNAMO_DISABLE"] = "1";
  EXPECT_EQ(get_script_verdicts("torch.compile(model)"), toolchain_note);

  write_file("site/vllm/__init__.py", "");
  EXPECT_EQ(get_verdicts("@/env"), missing_tool_failure);
  EXPECT_EQ(get_script_verdicts("import torch"), toolchain_warning);
  options.is_program_inferred = true;
  EXPECT_EQ(get_verdicts("@/env"), toolchain_warning);
}

TEST_F(ToolchainTest, ResolvesCompilerAsTritonDoes) {
  options.modules = {"triton"};
  for (const char* command : {"", "ccache gcc", "@/absent/gcc"}) {
    options.variables["CC"] = command;
    EXPECT_EQ(get_fix(), "unset CC") << command;
  }
  options.variables.erase("CC");
  run_shell("mv bin/gcc bin/clang");
  EXPECT_EQ(format_report("@/env"), "");
  run_shell("mv bin/clang bin/gcc-11");
  EXPECT_EQ(get_fix(), "export CC=@/bin/gcc-11");
  options.variables["CC"] = "gcc-11";
  EXPECT_EQ(format_report("@/env"), "");
  run_shell("chmod -x bin/gcc-11");
  EXPECT_THAT(get_fix(), AllOf(StartsWith("unset CC && apt-get update"), HasSubstr(" gcc libc6-dev")));
}

TEST_F(ToolchainTest, RequiresCxxCompilerForTorchCompileOnlyOnCpu) {
  run_shell("rm bin/g++");
  EXPECT_EQ(get_script_verdicts("torch.compile(model)"), toolchain_warning);
  options.no_gpu_severity = Severity::note;
  EXPECT_EQ(get_script_verdicts("torch.compile(model)"), missing_tool_failure);
  options.variables["CXX"] = "c++ -pipe";
  EXPECT_EQ(get_script_verdicts("torch.compile(model)"), "");
}

TEST_F(ToolchainTest, RequiresTritonForTorchCompileOnGpu) {
  run_shell("rm -r site/triton");
  EXPECT_EQ(get_verdicts("@/env"), "");
  EXPECT_EQ(get_script_verdicts("torch.compile(model)"), missing_tool_failure);
}

TEST_F(ToolchainTest, FindsMissingPythonHeader) {
  options.modules = {"triton"};
  run_shell("mv env/include/python3.11 env/include/python3.10");
  EXPECT_THAT(format_report("@/env"),
              StartsWith("fail library-missing: Triton would not compile: Python.h is missing"));
  options.variables["CPATH"] = "@/env/include/python3.10";
  EXPECT_EQ(format_report("@/env"), "");
}

TEST_F(ToolchainTest, FindsDriverWithoutLinkerName) {
  if (try_run_shell("ldconfig -p | grep -q libcuda.so").status->is_success()) GTEST_SKIP() << "a driver is installed";
  options.modules = {"triton"};
  set_triton_libraries("['cuda']");
  EXPECT_EQ(format_report("@/env"), "") << "the container runtime has not injected the driver yet";
  build_library("driver/libcuda.so.1", "");
  options.variables["LD_LIBRARY_PATH"] = "@/driver";
  EXPECT_EQ(get_verdicts("@/env"), missing_tool_failure);
  EXPECT_TRUE(try_run_shell(get_fix() + "\ncc -shared -o a.so -lcuda -L$TRITON_LIBCUDA_PATH", {{"HOME", "@/home"}})
                  .status->is_success());
  options.variables["TRITON_LIBCUDA_PATH"] = "@/home/libcuda";
  EXPECT_EQ(format_report("@/env"), "");
  set_triton_libraries("['libcuda.so.1']");
  EXPECT_EQ(get_fix(), "export TRITON_LIBCUDA_PATH=@/driver");
  options.variables.erase("TRITON_LIBCUDA_PATH");
  EXPECT_EQ(format_report("@/env"), "");
}

TEST_F(ToolchainTest, FindsNinjaOutsidePath) {
  install_deepspeed();
  run_shell("mv bin/ninja env/bin");
  EXPECT_EQ(get_verdicts("@/env"), toolchain_note) << "the job may activate the environment";
  options.modules = {"deepspeed"};
  EXPECT_EQ(get_fix(), "export PATH=@/env/bin:$PATH");
  options.variables["PATH"] = "@/env/bin:@/bin";
  EXPECT_EQ(format_report("@/env"), "");
  run_shell("rm env/bin/ninja");
  options.modules.clear();
  EXPECT_THAT(get_fix(), testing::EndsWith("-m pip install ninja"));
}

TEST_F(ToolchainTest, ComparesNvccWithPyTorch) {
  install_toolkit("cuda", "13.0");
  EXPECT_EQ(get_verdicts("@/env"), "note library-mismatch libraries.toolchain");
  EXPECT_EQ(get_script_verdicts("from torch.utils.cpp_extension import load\nload('a', ['a.cpp'])"), "");
  EXPECT_EQ(get_script_verdicts("from torch.utils import cpp_extension as c\nc.load('a', ['a.cu'])"),
            mismatched_tool_failure);
  install_deepspeed();
  EXPECT_EQ(get_verdicts("@/env"), mismatched_tool_failure);
  set_torch_cuda_version("12.3");
  EXPECT_THAT(get_fix(), AllOf(StartsWith("conda create "), HasSubstr("cuda-nvcc=12.3")));
  write_file("env/conda-meta/history", "# cmd: micromamba create\n");
  EXPECT_THAT(get_fix(), StartsWith("micromamba create "));
  install_toolkit("env", "12.3");
  EXPECT_EQ(get_fix(), "export CUDA_HOME=@/env");
  options.variables["DS_SKIP_CUDA_CHECK"] = "1";
  EXPECT_EQ(get_verdicts("@/env"), "warn library-mismatch libraries.toolchain");
  options.no_gpu_severity = Severity::note;
  EXPECT_EQ(get_verdicts("@/env"), "");
}

TEST_F(ToolchainTest, AppliesDeepSpeedsTableOfMinorVersions) {
  install_deepspeed();
  write_file("cuda/bin/nvcc", "#!/bin/sh\n");  // Its version is that of the headers, 12.4.
  run_shell("chmod +x cuda/bin/nvcc");
  EXPECT_EQ(format_report("@/env"), "");
  set_torch_cuda_version("12.9");
  EXPECT_THAT(format_report("@/env"), AllOf(HasSubstr("nvcc is from CUDA 12.4, and PyTorch was built for CUDA 12.9"),
                                            HasSubstr("fix: export DS_SKIP_CUDA_CHECK=1")));
  write_file("site/deepspeed/ops/op_builder/builder.py", "");
  EXPECT_EQ(format_report("@/env"), "");
}

TEST_F(ToolchainTest, SelectsCudaHomeAsPyTorchDoes) {
  install_deepspeed();
  install_toolkit("other", "11.8");
  options.variables["CUDA_PATH"] = "@/other";
  options.variables["PATH"] = "@/bin:@/cuda/bin";
  EXPECT_EQ(format_report("@/env"), "");
  options.variables["CUDA_HOME"] = "";
  EXPECT_THAT(format_report("@/env"), HasSubstr("CUDA_PATH is @/other"));
  options.variables.erase("CUDA_PATH");
  EXPECT_EQ(format_report("@/env"), "");
  run_shell("rm -r cuda/include");
  EXPECT_THAT(format_report("@/env"), HasSubstr("would not compile: @/cuda has no CUDA headers"));
}

TEST_F(ToolchainTest, RequiresOnlyNvccForImportOfPrebuiltDeepSpeed) {
  install_deepspeed("True");
  run_shell("rm bin/*");
  EXPECT_EQ(get_verdicts("@/env"), toolchain_note);
  run_shell("rm cuda/bin/nvcc");
  EXPECT_THAT(format_report("@/env"),
              StartsWith("fail library-missing: DeepSpeed's ops would not compile: @/cuda has no"));
  write_file("site/deepspeed/git_version_info.py", "probe_is_compatible(builder)\n");
  EXPECT_EQ(get_verdicts("@/env"), toolchain_note);
}

TEST_F(ToolchainTest, RequiresCompilersForDeepSpeedOnlyIfJobUsesIt) {
  install_deepspeed();
  run_shell("rm bin/c++");
  EXPECT_EQ(get_verdicts("@/env"), toolchain_note);
  EXPECT_EQ(get_script_verdicts("import torch"), toolchain_note);
  EXPECT_EQ(get_script_verdicts("TrainingArguments(deepspeed='zero.json')"), toolchain_warning);
  EXPECT_EQ(get_script_verdicts("import deepspeed"), missing_tool_failure);

  run_shell("cp bin/g++ bin/c++; rm cuda/bin/nvcc");
  EXPECT_EQ(get_verdicts("@/env"), missing_tool_failure) << "this release runs nvcc on import";
  write_file("site/deepspeed/git_version_info.py", "");
  EXPECT_EQ(get_verdicts("@/env"), toolchain_note);
  EXPECT_EQ(get_script_verdicts("import deepspeed"), missing_tool_failure);
}

TEST_F(ToolchainTest, IgnoresImportOfCompilerSettings) {
  run_shell("rm bin/gcc bin/ninja");
  for (const char* source : {"import torch._inductor.config as settings", "from torch._inductor import config",
                             "from torch.utils.cpp_extension import CUDA_HOME"})
    EXPECT_EQ(get_script_verdicts(source), toolchain_note) << source;
  run_shell("cp bin/g++ bin/gcc");
  EXPECT_EQ(get_script_verdicts("from torch.utils.cpp_extension import CUDA_HOME, load_inline"), missing_tool_failure);
}

TEST_F(ToolchainTest, ComparesCompilersWithGpu) {
  constexpr const char* architecture_failure = "fail gpu-architecture libraries.toolchain";
  options.modules = {"torch.utils.cpp_extension", "triton"};
  options.target.gpus = {{"GB10", 121}};
  EXPECT_EQ(get_verdicts("@/env"), "") << "PyTorch compiles for sm_120 instead";
  build_cuda_tool("site/triton/backends/nvidia/bin/ptxas", "12.8");
  EXPECT_EQ(get_verdicts("@/env"), architecture_failure);
  options.target.gpus = {{"B200", 100}};
  EXPECT_EQ(get_verdicts("@/env"), "");
  install_toolkit("cuda", "12.4");
  EXPECT_EQ(get_verdicts("@/env"), architecture_failure);
  options.variables["TORCH_CUDA_ARCH_LIST"] = "8.0;9.0+PTX";
  EXPECT_EQ(get_verdicts("@/env"), "");

  set_torch_cuda_version("13.0");
  install_toolkit("cuda", "13.0");
  options.variables["TORCH_CUDA_ARCH_LIST"] = "7.0 9.0a";
  EXPECT_EQ(get_fix(), "unset TORCH_CUDA_ARCH_LIST");
}

TEST_F(ToolchainTest, ComparesNvccWithHostCompiler) {
  install_deepspeed();
  run_shell("cd bin; mv gcc gcc-13; ln -s gcc-13 gcc; cp gcc-13 gcc-11; cp gcc-13 g++-11");
  EXPECT_EQ(get_fix(), "export CC=gcc-11 CXX=g++-11");
  options.variables["CC"] = "gcc-11";
  EXPECT_EQ(format_report("@/env"), "");
}

using TritonImportTest = AuditFixture;

TEST_F(TritonImportTest, RunsCompilerAndReportsItsError) {
  write_file("triton/__init__.py", "def jit(function): return function\n");
  write_file("triton/language.py", "");
  write_file("triton/runtime/build.py",
             "import os, subprocess\n"
             "def _build(name, source, directory, library_dirs, include_dirs, language='c'):\n"
             "  subprocess.check_call(['cc', '-fsyntax-only', source, '-nostdinc', '-I' + os.environ['INCLUDE']])\n");
  const ImportTestConfig config{
      .interpreter = "/usr/bin/python3",
      .modules = {"triton"},
      .variables = {{"PATH", "/usr/bin"}, {"PYTHONPATH", expand_paths("@/")}, {"INCLUDE", expand_paths("@/")}}};
  const std::optional<Finding> failure = run_import_test(config).failure;
  ASSERT_TRUE(failure);
  EXPECT_EQ(failure->cause, Cause::library_missing);
  EXPECT_THAT(*failure, HasMessage("cc exited with status 1"));
  write_file("Python.h", "#define PYTHON_API_VERSION 1\n");
  EXPECT_FALSE(run_import_test(config).failure);
}

using JobSourceTest = AuditFixture;

TEST_F(JobSourceTest, AgreesWithBlockStructureOfRandomScripts) {
  std::mt19937 random{17};
  const std::vector<std::pair<std::string, bool>> is_conditional_by_header{
      {"if a:", true},       {"try:", true},         {"with a as b:", false},
      {"def f(\n):", false}, {"for a in b:", false}, {"if __name__ == '__main__':", false}};
  std::string script;
  std::vector<bool> enclosing_blocks;
  std::map<std::string, ModuleUse, std::less<>> expected_uses;
  for (int index = 0; index < 500; ++index) {
    enclosing_blocks.resize(random() % (enclosing_blocks.size() + 1));
    while (random() % 2 == 0) {
      const auto& [header, is_conditional] = is_conditional_by_header[random() % is_conditional_by_header.size()];
      script += std::string(enclosing_blocks.size(), ' ') + header + "\n\n";
      enclosing_blocks.push_back(is_conditional);
    }
    script += fmt::format("{}import m{}  # if\n", std::string(enclosing_blocks.size(), ' '), index);
    expected_uses[fmt::format("m{}", index)] =
        std::ranges::count(enclosing_blocks, true) != 0 ? ModuleUse::conditional : ModuleUse::certain;
  }
  write_file("train.py", "\xef\xbb\xbf" + script);
  FileTree files;
  EXPECT_EQ(read_job_source(files, expand_paths("@/train.py")).modules, expected_uses);
}

}  // namespace
}  // namespace gpucheck
