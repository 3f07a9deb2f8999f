#include "base/version.h"

namespace tensorferry {

const char* Version() { return TENSORFERRY_VERSION; }

}  // namespace tensorferry
