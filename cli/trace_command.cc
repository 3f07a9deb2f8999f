#include "base/clock.h"
#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/commands.h"

namespace tensorferry {

absl::Status RecordTrace(const TraceRequest& request, const ClientOptions& options,
                         Console& console) {
  FERRY_ASSIGN_OR_RETURN(Client client, Client::Connect(options));
  FERRY_ASSIGN_OR_RETURN(Trace trace,
                         client.StartTrace(request.path, {.cancel = console.interrupt()}));
  console.Say("recording");
  // An interrupt only ends it early.
  const WaitLimit until{After(request.duration), console.interrupt()};
  while (until.Pause(std::chrono::hours(1))) {
  }
  FERRY_ASSIGN_OR_RETURN(const TraceInfo info, trace.Finish());
  for (const std::string& problem : info.problems) {
    Log(LogLevel::kWarning, "the trace may lack spans of ", problem);
  }
  if (info.dropped > 0) {
    Log(LogLevel::kWarning, "there was no room for ", info.dropped, " spans; trace a shorter time");
  }
  console.Report(absl::StrCat("wrote ", info.spans, " spans of ", ListNames(info.servers), " to ",
                              Printable(request.path), "; open it in Perfetto"),
                 {{"path", request.path},
                  {"servers", info.servers},
                  {"spans", info.spans},
                  {"dropped", info.dropped},
                  {"problems", info.problems}});
  return absl::OkStatus();
}

}  // namespace tensorferry
