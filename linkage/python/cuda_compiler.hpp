// Checks the CUDA compilers of run-time compilation against PyTorch's CUDA version, the GPUs and the host compiler.
#pragma once

#include <optional>

#include "linkage/python/host_toolchain.hpp"

namespace gpucheck {

enum class ExtensionBuilder { cpp_extension, deepspeed };

/// Checks that the toolkit which PyTorch selects has nvcc. Requires a PyTorch with CUDA, as does check_nvcc.
[[nodiscard]] std::optional<ToolchainProblem> check_cuda_home(const PythonJob& job);
/// Checks that `builder` accepts that toolkit, and that it compiles for the target GPUs.
[[nodiscard]] std::optional<ToolchainProblem> check_nvcc(const PythonJob& job, ExtensionBuilder builder);
/// Checks that the ptxas which Triton selects compiles for the target GPUs.
[[nodiscard]] std::optional<ToolchainProblem> check_triton_ptxas(const PythonJob& job);

}  // namespace gpucheck
