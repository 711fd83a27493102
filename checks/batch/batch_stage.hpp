// The batch stage of `gpucheck batch`. The main job's is `check_batch`, in checks/stages.hpp.
#pragma once

#include "checks/framework/stage_context.hpp"

namespace gpucheck {

/// Throws UsageError if the model cannot be traced, where `check_batch` skips the stage.
void check_batch_or_throw(StageContext& stage);

}  // namespace gpucheck
