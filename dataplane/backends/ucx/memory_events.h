#pragma once

namespace tensorferry {

// Whether UCX's hooks see memory being unmapped in this process.
bool UcxSeesUnmapping();

}  // namespace tensorferry
