#include "devices/resource_manager.h"

namespace tensorferry {

absl::Status ResourceManager::Add(const std::string& container, const std::string& name,
                                  std::shared_ptr<Resource> resource) {
  const MutexLock lock(mutex_);
  std::shared_ptr<Resource>& place = resources_[{container, name}];
  if (place == nullptr) {
    place = std::move(resource);
    return absl::OkStatus();
  }
  return Error(absl::StatusCode::kAlreadyExists, "the container ", Quoted(container),
               " already has a resource ", Quoted(name));
}

std::vector<std::shared_ptr<Resource>> ResourceManager::Clear(const std::string& container) {
  const MutexLock lock(mutex_);
  std::vector<std::shared_ptr<Resource>> removed;
  for (auto next = resources_.lower_bound({container, ""});
       next != resources_.end() && next->first.first == container; next = resources_.erase(next)) {
    removed.push_back(std::move(next->second));
  }
  return removed;
}

absl::StatusOr<std::shared_ptr<Resource>> ResourceManager::FindAny(const std::string& container,
                                                                   const std::string& name) const {
  const MutexLock lock(mutex_);
  if (auto found = resources_.find({container, name}); found != resources_.end()) {
    return found->second;
  }
  return Error(absl::StatusCode::kNotFound, "the container ", Quoted(container),
               " has no resource ", Quoted(name));
}

}  // namespace tensorferry
