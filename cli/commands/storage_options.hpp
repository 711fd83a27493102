// The main job's options for the storage stage.
#pragma once

#include "cli/framework/command.hpp"

namespace gpucheck {

/// Returns --output-dir and --data-dir.
[[nodiscard]] OptionList get_storage_options();

}  // namespace gpucheck
