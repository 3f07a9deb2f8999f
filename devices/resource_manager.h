#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "base/mutex.h"
#include "base/status.h"
#include "base/text.h"

namespace tensorferry {

// State that lives on a device between a graph's steps, such as a variable.
class Resource {
 public:
  virtual ~Resource() = default;
};

// One Device's resources, by container and name. Any thread may call it.
class ResourceManager {
 public:
  absl::Status Add(const std::string& container, const std::string& name,
                   std::shared_ptr<Resource> resource);

  template <typename T>
  absl::StatusOr<std::shared_ptr<T>> Find(const std::string& container,
                                          const std::string& name) const {
    FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<Resource> resource, FindAny(container, name));
    if (auto typed = std::dynamic_pointer_cast<T>(resource)) return typed;
    return Invalid("the resource ", Quoted(name), " is of another type");
  }

  // Empties the container. Its resources live until the result is dropped.
  std::vector<std::shared_ptr<Resource>> Clear(const std::string& container);

 private:
  absl::StatusOr<std::shared_ptr<Resource>> FindAny(const std::string& container,
                                                    const std::string& name) const;

  mutable Mutex mutex_;
  std::map<std::pair<std::string, std::string>, std::shared_ptr<Resource>> resources_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorferry
