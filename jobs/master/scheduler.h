#pragma once

#include <vector>

#include "jobs/master/job.h"
#include "jobs/master/task_worker_table.h"

namespace tensorferry {

// Gives a running job's turns to those of `fit` that can take them.
void HandOut(Job& job, const std::vector<TaskWorker*>& fit);

}  // namespace tensorferry
