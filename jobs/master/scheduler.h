#pragma once

#include <vector>

#include "jobs/master/job.h"
#include "jobs/master/task_worker_table.h"

namespace tensorferry {

// Assigns a running job's turns to the `eligible` workers that have room, the least loaded first.
void AssignTasks(Job& job, const std::vector<TaskWorker*>& eligible);

}  // namespace tensorferry
