gpucheck_test(linkage USES linkage SOURCES elf_fixture_builder.cpp)
target_compile_definitions(linkage_test PRIVATE GPUCHECK_NVCC="${GPUCHECK_NVCC}")
set_property(SOURCE requirements_test.cpp PROPERTY COMPILE_DEFINITIONS GPUCHECK_TEST_PYTORCH="${GPUCHECK_TEST_PYTORCH}")
