// `gpucheck explain`: finds the root cause in the logs of a failed job.
#pragma once

#include "cli/framework/command.hpp"

namespace gpucheck {

struct ExplainOptions {
  std::vector<std::string> log_paths;  // Files and directories; "-" is standard input.
};

[[nodiscard]] Subcommand make_explain_command();

}  // namespace gpucheck
