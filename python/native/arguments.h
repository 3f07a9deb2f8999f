// Checks the arguments that many calls share. `what` names one in an error.
#pragma once

#include <string_view>

#include "python/native/types.h"

namespace tensorferry::python {

// The text lives as long as `value`.
std::string_view TextOf(nb::handle value, const char* what);
int64_t Int64Of(nb::handle value, const char* what);
// From None, a number or a timedelta.
Seconds SecondsOf(Anything timeout);

}  // namespace tensorferry::python
