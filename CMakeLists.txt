cmake_minimum_required(VERSION 3.22)
project(gpucheck VERSION 0.1.0 LANGUAGES C CXX)

option(GPUCHECK_BUILD_TESTS "Build the tests, the simulated GPU stack and the benchmarks" ON)
option(GPUCHECK_PRECOMPILE_HEADERS "Precompile the standard library, fmt and nlohmann-json" OFF)
set(GPUCHECK_OPTIMIZATION "-O2" CACHE STRING "The compiler flags of the Release build type")
set(GPUCHECK_SANITIZERS "" CACHE STRING "What clang gets after -fsanitize=")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(Targets)
include(Dependencies)
include(Cuda)

# A directory includes only the directories listed before it.
foreach(directory base system device diagnosis linkage collectives monitor workload report checks launcher cli packaging)
  add_subdirectory(${directory})
endforeach()

if(GPUCHECK_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
