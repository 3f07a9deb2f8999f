#pragma once

#include "tests/fabric/line_rate/pairing.h"
#include "tests/fabric/remote/hosts.h"

namespace tensorferry::fabric {

inline TwoHosts SurveyHosts() {
  const Json request = {{"call", "facts"}};
  return {CallHost(0, request).get<HostFacts>(), CallHost(1, request).get<HostFacts>()};
}

}  // namespace tensorferry::fabric
