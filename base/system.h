// Small wrappers around the operating system, and what a process knows of itself.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <tuple>
#include <utility>

#include "absl/status/status.h"

namespace tensorferry {

// Owns a descriptor, and closes it.
class FileDescriptor {
 public:
  FileDescriptor() = default;
  explicit FileDescriptor(int fd) : fd_(fd) {}
  FileDescriptor(FileDescriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~FileDescriptor();

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// A member that tells its object whether it is now a copy in a forked child. Such a copy has no
// threads and shares its sockets with the parent, so it must be neither used nor torn down.
class ForkGuard {
 public:
  ForkGuard();
  bool forked() const;
  absl::Status Check() const;  // FAILED_PRECONDITION if forked.

 private:
  unsigned generation_;
};

// Owns a T, which a forked child abandons rather than destroys.
template <typename T>
class ProcessLocal : public ForkGuard {
 public:
  template <typename... Arguments>
  explicit ProcessLocal(Arguments&&... arguments)
      : object_(std::make_unique<T>(std::forward<Arguments>(arguments)...)) {}
  ~ProcessLocal() {
    if (forked()) std::ignore = object_.release();
  }

  T* operator->() const { return object_.get(); }

 private:
  std::unique_ptr<T> object_;
};

// Unguessable, and never 0.
uint64_t RandomId();
std::string RandomBytes(size_t count);

uint64_t PhysicalMemory();

// Lets the process have as many descriptors as the system allows it.
void RaiseDescriptorLimit();

// The first line of a file such as those in /proc and /sys; empty if it cannot be read.
std::string ReadLine(const std::string& path);

// `release` is as `uname -r` gives it.
bool KernelIsAtLeast(const std::string& release, int major, int minor);

// This release, such as "0.1.0".
const char* Version();

}  // namespace tensorferry
