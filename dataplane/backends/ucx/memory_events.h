// UCX's registration cache stays right because UCX patches the C library to see memory being
// unmapped. A process may hold several copies of UCX, as when it imports NIXL's wheel, and each
// overwrites the patches as it loads. So we have each copy pass its events to the one before it.
#pragma once

namespace tensorferry {

// Takes in any copy that has been loaded since the last call. Nothing announces one, so this must
// come before UCX registers memory. It only compares two words if there is none.
void KeepUcxSeeingUnmapping();

// Whether our UCX sees memory being unmapped in this process.
bool UcxSeesUnmapping();

// Whether the loader has bound one copy to another, as it does if the first one's symbols are
// global. That one has then been initialized twice, and may hang.
bool UcxCopiesAreEntangled();

}  // namespace tensorferry
