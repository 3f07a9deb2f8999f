// Where UCX's log goes.
#pragma once

#include <string>
#include <string_view>

namespace tensorferry {

// Call it before anything of UCX's that may log. Only the first call does anything.
void TakeOverUcxLog();

// UCX returns a bare code, and says why only in its log. While one of these lives, it collects this
// thread's warnings and errors, which UcxError then adds to its status. Make one just before the
// call that may fail, and never around ucp_worker_progress, which serves every connection.
class UcxComplaints {
 public:
  UcxComplaints();
  ~UcxComplaints();
  UcxComplaints(const UcxComplaints&) = delete;
  UcxComplaints& operator=(const UcxComplaints&) = delete;

  // These work on this thread's latest one, and do nothing if it has none.
  static void Add(std::string_view line);
  static std::string Take();

 private:
  UcxComplaints* const outer_;
  std::string text_;
};

}  // namespace tensorferry
