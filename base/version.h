#pragma once

namespace tensorferry {

// Such as "0.1.0".
const char* Version();

}  // namespace tensorferry
