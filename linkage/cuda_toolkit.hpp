// Identifies an installed CUDA toolkit and what its compiler supports, without running it.
#pragma once

#include <optional>
#include <string>

#include "linkage/object_store.hpp"

namespace gpucheck {

/// Returns the release that nvcc or ptxas at `path` prints for --version, such as 12080. Returns 0 if it is unknown.
[[nodiscard]] int read_cuda_tool_version(ObjectStore& store, const std::string& path);

struct CudaToolkit {
  std::string home;
  bool has_nvcc = false;
  bool has_headers = false;
  int version = 0;          // 0 if it is unknown.
  int max_gcc_version = 0;  // The newest major version that nvcc accepts as its host compiler; 0 if it is unknown.
};
[[nodiscard]] CudaToolkit read_cuda_toolkit(ObjectStore& store, const std::string& home);

/// Returns the first CUDA release that compiles for `architecture` (90 for sm_90), or 0 if it is unknown.
[[nodiscard]] int get_first_cuda_version(int architecture);
/// Returns the newest architecture that `cuda_version` is known to compile for.
[[nodiscard]] int get_max_architecture(int cuda_version);
/// Returns false if the compiler of `cuda_version` is known to reject `architecture`, as too new or as too old.
[[nodiscard]] bool can_compile_for(int cuda_version, int architecture);

}  // namespace gpucheck
