#pragma once

#include <vector>

#include "jobs/crew.h"
#include "jobs/job.h"

namespace tensorferry {

// Gives a running job's turns to those of `fit` that can take them.
void HandOut(Job& job, const std::vector<Hand*>& fit);

}  // namespace tensorferry
