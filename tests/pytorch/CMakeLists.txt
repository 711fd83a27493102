# Each *_test.py runs gpucheck with a real CPU build of PyTorch, which scripts/test installs.
file(GLOB test_scripts CONFIGURE_DEPENDS *_test.py)
foreach(script IN LISTS test_scripts)
  get_filename_component(name "${script}" NAME_WE)
  string(REGEX REPLACE "_test$" "" name ${name})
  add_test(NAME pytorch.${name} COMMAND "${GPUCHECK_TEST_PYTHON}" -B "${script}")
  set_tests_properties(pytorch.${name} PROPERTIES TIMEOUT 300 ENVIRONMENT
    "BUILD_DIR=${PROJECT_BINARY_DIR};PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/report;PYTORCH_PYTHON=${GPUCHECK_TEST_PYTORCH}")
endforeach()
