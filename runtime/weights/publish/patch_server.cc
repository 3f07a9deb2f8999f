#include "runtime/weights/publish/patch_server.h"

namespace tensorferry {

void PatchServer::Add(ProgressEngine& engine, ThreadPool& threads, std::shared_ptr<ServedCall> call,
                      PatchRequest request, Done done) {
  const std::stop_source over;
  call->OnEnd([over](const absl::Status&) { over.request_stop(); });
  const absl::Status submitted =
      threads.Submit([this, &engine, call, request = std::move(request), done = std::move(done),
                      cancel = over.get_token()]() mutable {
        {
          const ProgressEngine::Lock lock(engine);
          if (std::exchange(call, nullptr)->over()) return void(done = nullptr);
          ++running_;
        }
        absl::StatusOr<std::string> patches = MakePatches(request, {.cancel = cancel});
        const ProgressEngine::Lock lock(engine);
        --running_;
        std::exchange(done, nullptr)(std::move(patches));
      });
  if (!submitted.ok()) call->Fail(submitted);
}

}  // namespace tensorferry
