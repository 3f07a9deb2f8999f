// The whole public API. Start reading at worker.h and session.h.
#pragma once

#include "tensorferry/client.h"
#include "tensorferry/errors.h"
#include "tensorferry/future.h"
#include "tensorferry/graph.h"
#include "tensorferry/job.h"
#include "tensorferry/master.h"
#include "tensorferry/op.h"
#include "tensorferry/path.h"
#include "tensorferry/pool.h"
#include "tensorferry/publication.h"
#include "tensorferry/session.h"
#include "tensorferry/step.h"
#include "tensorferry/tensor.h"
#include "tensorferry/trace.h"
#include "tensorferry/worker.h"
