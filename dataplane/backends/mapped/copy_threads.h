#pragma once

#include <memory>

#include "dataplane/backends/mapped/mapped_copy.h"

namespace tensorferry {

// Lets the process's "ferry-copy" threads take pieces of a large copy. They start as needed, and
// end when idle. The caller takes pieces too, so the copy ends even if no thread can start.
void ShareCopy(const std::shared_ptr<MappedCopy>& copy);

// Whether a peer with as many cores as this process would use all of them to copy that many bytes.
bool CopyTakesEveryCore(uint64_t size);

}  // namespace tensorferry
