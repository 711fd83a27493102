// The stages. Each is defined in the subdirectory with its name.
#pragma once

#include "checks/framework/stage_context.hpp"

namespace gpucheck {

void check_launch(StageContext& stage);
void check_libraries(StageContext& stage);
void check_storage(StageContext& stage);
void check_devices(StageContext& stage);
void check_compute(StageContext& stage);
void check_collectives(StageContext& stage);
void check_batch(StageContext& stage);

// The setup that later stages require. It runs instead of the checks if the stage is not selected.
void set_up_launch(StageContext& stage);
void set_up_devices(StageContext& stage);

/// Starts loading the compute stage's libraries in the background, while the CUDA contexts are created.
void start_loading_libraries(StageContext& stage);

}  // namespace gpucheck
