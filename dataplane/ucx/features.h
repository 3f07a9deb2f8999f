#pragma once

#include <string>

namespace tensorferry {

// Of the UCX in this process.
struct UcxFeatures {
  std::string version;
  bool cuda = false;
  bool dmabuf = false;
  bool several_rails = false;
  bool sees_unmapping = false;
};

UcxFeatures QueryUcxFeatures();

}  // namespace tensorferry
