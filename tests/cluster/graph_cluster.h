#pragma once

#include <list>
#include <map>

#include "tests/cluster/local_cluster.h"
#include "tests/support/ops.h"

namespace tensorferry {

// Workers in the session "s".
class Graphs : public LocalCluster {
 protected:
  // Replaces one of that name.
  Session& Add(const std::string& name, const std::vector<Op>& ops = {}) {
    workers_.erase(name);
    Worker& worker = workers_.emplace(name, StartWorker(name, {.ops = ops})).first->second;
    return sessions_.emplace_back(Must(worker.Join("s")));
  }
  void Remove(const std::string& name) { workers_.erase(name); }

  // The workers outlive a test's body, so their ops must not refer to its locals.
  std::atomic<int64_t> calls_ = 0;
  Gate gate_;
  Graph graph_;
  const Ints one_two_ = {1, 2};

 private:
  std::map<std::string, Worker> workers_;
  std::list<Session> sessions_;
};

}  // namespace tensorferry
