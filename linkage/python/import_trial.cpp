#include "linkage/python/import_trial.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <system_error>

#include "base/child_process.hpp"
#include "base/progress.hpp"
#include "base/text.hpp"
#include "diagnosis/diagnose.hpp"
#include "diagnosis/secrets.hpp"
#include "linkage/python/installer.hpp"

namespace gpucheck {
namespace {

constexpr const char* import_test_script =
#include "import_trial_script.inc"
    ;
// The protocol of import_trial.py: it prints the marker and a description before each step, then the marker and the
// completion token.
constexpr std::string_view step_marker = "\ngpucheck: ";
constexpr std::string_view completion_token = "done";
constexpr int compiler_failure_status = 86;

constexpr std::size_t max_evidence_line_length = 400;
constexpr Seconds import_poll_interval{0.05};

Command make_import_test_command(const ImportTestConfig& config) {
  Command command{{config.interpreter, "-B", "-c", import_test_script, config.device}, config.variables};
  command.arguments.insert(command.arguments.end(), config.modules.begin(), config.modules.end());
  remove_launcher_variables(command.environment);
  // Otherwise JAX and TensorFlow preallocate most of the GPU's memory, which may be in use.
  command.environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false";
  command.environment["TF_FORCE_GPU_ALLOW_GROWTH"] = "true";
  return command;
}

Finding make_import_failure_finding(const ImportTestConfig& config, const std::string& step,
                                    const std::optional<ExitStatus>& status, std::string_view output) {
  Finding finding{.check = "libraries.import",
                  .summary = status ? fmt::format("{} failed: Python {}", step, status->format_description())
                                    : fmt::format("{} did not finish within {}", step, format_duration(config.timeout)),
                  .fix = status ? fmt::format("run this for the full traceback: {} -X faulthandler -c 'import {}'",
                                              quote_shell_argument(config.interpreter), fmt::join(config.modules, ", "))
                                : "if the file system is only slow, raise --timeout"};
  constexpr std::ptrdiff_t max_evidence_lines = 3;
  std::vector<std::string> lines = split_nonempty_lines(output);
  std::erase_if(lines, [](const std::string& line) {
    return line.starts_with("File \"") || line.starts_with("^") || line.starts_with("Traceback");
  });
  for (auto line = lines.end() - std::min(max_evidence_lines, std::ssize(lines)); line != lines.end(); ++line)
    finding.evidence.push_back(make_excerpt(*line, max_evidence_line_length));
  if (!status) return finding;

  if (const std::optional<Diagnosis> diagnosis = diagnose_error(output);
      diagnosis && diagnosis->cause != Cause::unknown && diagnosis->cause != Cause::application) {
    finding.cause = diagnosis->cause;
    finding.summary = fmt::format("{} failed: {}", step, diagnosis->summary);
    finding.fix = diagnosis->fix;
  } else if (status->code == compiler_failure_status) {
    finding.check = "libraries.toolchain";
    finding.cause = Cause::library_missing;
    finding.summary = fmt::format("{} failed: the compiler reported an error", step);
    finding.fix = "install what the compiler's message names, or set CC to a C compiler that works";
  } else if (!lines.empty() && lines.back().starts_with("ModuleNotFoundError")) {
    finding.cause = Cause::library_missing;
    finding.summary = fmt::format("{} failed: a module is not installed", step);
    ObjectStore store;
    finding.fix = fmt::format("install it ({}), or specify the job's interpreter",
                              format_install_command({store, config.interpreter, config.variables}, {"PACKAGE"}));
  }
  return finding;
}

}  // namespace

void remove_launcher_variables(Environment& environment) {
  std::erase_if(environment, [](const auto& entry) {
    return starts_with_any(entry.first, {"PMI_", "PMIX_", "OMPI_COMM_", "OMPI_MCA_ess", "OMPI_MCA_orte", "SLURM_"});
  });
}

ImportResult run_import_test(const ImportTestConfig& config) {
  std::optional<ChildProcess> python;
  try {
    python.emplace(make_import_test_command(config));
  } catch (const std::system_error& error) {
    return {.failure = Finding{
                .check = "libraries.import",
                .cause = Cause::library_missing,
                .summary = fmt::format("{} cannot be started", config.interpreter),
                .evidence = {error.what()},
                .fix = "check that it is executable (chmod +x), and that its file system is not mounted noexec"}};
  }

  ImportResult result;
  std::string step = "starting Python";
  std::string output;  // Output of the current step.
  std::optional<ExitStatus> status;
  for (auto step_start = Clock::now(); !status && get_elapsed_time(step_start) < config.timeout;) {
    begin_step("waiting for " + step, TimeoutClass::startup);  // This loop's timeout gives a more specific finding.
    status = python->wait_for_exit(import_poll_interval);
    python->read_output(output);
    for (std::size_t marker_offset = 0, end = 0; (marker_offset = output.find(step_marker)) != std::string::npos &&
                                                 (end = output.find('\n', marker_offset + 1)) != std::string::npos;) {
      result.steps.push_back(std::exchange(
          step, output.substr(marker_offset + step_marker.size(), end - marker_offset - step_marker.size())));
      output.erase(0, end);
      step_start = Clock::now();
    }
    if (std::ssize(output) > MiB) get_process_secrets().erase_prefix(output, output.size() - MiB);
  }
  if (!result.steps.empty()) result.steps.erase(result.steps.begin());
  if (step != completion_token) result.failure = make_import_failure_finding(config, step, status, output);
  return result;
}

}  // namespace gpucheck
