// What surrounds the manual's C++ blocks.
#pragma once

#include <cstdlib>
#include <iostream>
#include <list>
#include <string>
#include <utility>

#include "tensorferry/tensorferry.h"

using namespace tensorferry;

#define EXPECT(condition) \
  if (!(condition)) return absl::InternalError("expected " #condition)

inline void Must(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << status << "\n";
  std::_Exit(1);
}

template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

// A master on the default port, and its workers.
class Cluster {
 public:
  Worker& Start(WorkerOptions options) {
    options.master = master_.address();
    return workers_.emplace_back(Must(Worker::Start(options)));
  }
  Session Join(const std::string& name) { return Must(Start({.name = name}).Join("demo")); }

 private:
  Master master_ = Must(Master::Start({.heartbeat_misses = 100}));
  std::list<Worker> workers_;
};
