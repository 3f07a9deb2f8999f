#pragma once

#include <cstdlib>
#include <optional>
#include <string>

namespace tensorferry {

// Sets an environment variable for as long as it lives.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    setenv(name, value, /*replace=*/1);
  }
  ~ScopedVariable() { old_ ? setenv(name_, old_->c_str(), /*replace=*/1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> old_;
};

}  // namespace tensorferry
