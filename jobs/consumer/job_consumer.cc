#include "jobs/consumer/job_consumer.h"

#include "base/exhaustion.h"
#include "base/limits.h"
#include "base/log.h"
#include "jobs/specs.h"
#include "runtime/rendezvous/rendezvous.h"

namespace tensorferry {
namespace {

using namespace std::chrono_literals;

constexpr Nanos kReportInterval = 200ms;
constexpr Nanos kReportTimeout = 5s;
constexpr Nanos kLeaveTimeout = 3s;  // Enough to find a master that has restarted.
constexpr Nanos kStarvingAfter = 1s;
constexpr Nanos kJobPollInterval = 50ms;

absl::Status CheckOptions(const ConsumeOptions& options) {
  FERRY_RETURN_IF_ERROR(CheckRange("prefetch", options.prefetch, kMaxPrefetch));
  FERRY_RETURN_IF_ERROR(CheckRange("max_tasks", options.max_tasks, kMaxTasksOfConsumer));
  return options.last_epoch.value_or(0) < 0 ? Invalid("last_epoch must be 0 or more")
                                            : absl::OkStatus();
}

// After such an error the master runs the task again, so the consumer carries on.
bool IsSendersFault(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsAborted(status) || absl::IsDataLoss(status);
}

Element ElementOf(const Message& message, const v1::ElementTag& tag) {
  return {message.tensor,
          message.group,
          message.is_group,
          tag.epoch(),
          static_cast<int64_t>(tag.task()),
          static_cast<int64_t>(tag.index()),
          message.structure};
}

}  // namespace

// Wakes the threads that wait in Next. The posted receives share it, and may outlive the consumer.
struct JobConsumer::Waiters {
  void Wake() REQUIRES_ENGINE {
    if (signal != nullptr) std::exchange(signal, nullptr)->Raise(true);
  }

  std::shared_ptr<Signal<bool>> signal;  // Set while Next has found nothing.
  Instant since;
};

// Beginning and ending.

absl::Status JobConsumer::Start(const std::string& job, const WaitLimit& wait_limit) {
  FERRY_RETURN_IF_ERROR(CheckNameOfJob(job));
  FERRY_RETURN_IF_ERROR(CheckOptions(options_));
  std::stop_source cancel;
  const std::stop_callback by_caller(wait_limit.cancel, [&] { cancel.request_stop(); });
  const std::stop_callback by_stop(host_.draining(), [&] { cancel.request_stop(); });
  const WaitLimit until_stop{wait_limit.deadline, cancel.get_token()};
  FERRY_RETURN_IF_ERROR(AwaitJob(job, until_stop));
  waiters_ = std::make_shared<Waiters>();
  FERRY_ASSIGN_OR_RETURN(session_, host_.JoinJob(job_, until_stop));
  {
    const MutexLock lock(mutex_);
    const ProgressEngine::Lock engine(*host_.engine());
    FERRY_RETURN_IF_ERROR(PostReceives());
  }
  FERRY_RETURN_IF_ERROR(Attach(until_stop));
  absl::Status started =
      StartThread(reporter_, "ferry-consume", [this](auto& stop) { ReportUntil(stop); });
  if (!started.ok()) {
    Report(/*leaving=*/true, {Now() + kReportInterval}).IgnoreError();
    return started;
  }
  on_stop_.emplace(host_.draining(),
                   [this] { Close(absl::CancelledError("this worker has stopped")); });
  return absl::OkStatus();
}

absl::Status JobConsumer::AwaitJob(const std::string& name, const WaitLimit& wait_limit) {
  v1::DescribeJobRequest request;
  request.set_name(name);
  request.set_brief(true);
  for (bool absent = false;; absent = true) {
    const auto response = host_.master().Call(request, wait_limit);
    if (response.ok()) {
      // This is no error for a rank that came late, but the caller may have meant the next run.
      if (response->status().progress().state() == v1::JobProgress::SUCCEEDED) {
        Log(LogLevel::kWarning, "the job ", Quoted(name),
            " has finished already, and has nothing "
            "left to consume; for another run, submit it again first");
      }
      job_ = response->status().job();
      return absl::OkStatus();
    }
    const bool just_late = absent && absl::IsDeadlineExceeded(response.status());
    if (!absl::IsNotFound(response.status()) && !just_late) return response.status();
    if (!wait_limit.Pause(kJobPollInterval)) return wait_limit.GaveUp("no such job was submitted");
  }
}

absl::Status JobConsumer::Attach(const WaitLimit& wait_limit) {
  for (Backoff backoff;;) {
    absl::Status status = Report(/*leaving=*/false, wait_limit);
    // NOT_FOUND lasts until the worker has registered again.
    if (absl::IsNotFound(status) && wait_limit.Pause(backoff.Next())) continue;
    if (!status.ok()) Report(/*leaving=*/true, {Now() + kReportInterval}).IgnoreError();
    return status;
  }
}

JobConsumer::~JobConsumer() {
  on_stop_.reset();
  Close(absl::CancelledError());
}

void JobConsumer::Close(const absl::Status& reason) {
  std::call_once(closed_, [&] {
    if (session_.port == nullptr) return;
    {
      const MutexLock lock(mutex_);
      const ProgressEngine::Lock engine(*host_.engine());
      TakeEnds();
      End(reason);
    }
    reporter_ = {};
    {
      const MutexLock lock(mutex_);
      const ProgressEngine::Lock engine(*host_.engine());
      if (Rendezvous* rendezvous = session_.port->rendezvous()) {
        rendezvous->AbortStep(KeyOfConsumer(id_).step,
                              absl::AbortedError("the consumer has closed"));
      }
      receives_.clear();
    }
    host_.Release(session_.handle);
  });
}

// Elements.

absl::StatusOr<std::optional<Element>> JobConsumer::Next(const WaitLimit& wait_limit) {
  absl::StatusOr<std::optional<Element>> element = std::nullopt;
  FERRY_RETURN_IF_ERROR(
      WaitUntil(wait_limit, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) REQUIRES_ENGINE {
        element = TakeArrived(/*take_element=*/true);
        if (!element.ok()) End(element.status());
        return !element.ok() || element->has_value();
      }));
  if (!element.ok() || element->has_value()) return element;
  const MutexLock lock(mutex_);
  FERRY_RETURN_IF_ERROR(outcome_.value_or(absl::OkStatus()));
  return std::nullopt;
}

absl::Status JobConsumer::Wait(const WaitLimit& wait_limit) {
  return WaitUntil(wait_limit, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) REQUIRES_ENGINE {
    TakeEnds();  // Which leaves only elements.
    for (const auto& receive : receives_) {
      v1::ElementTag tag;
      if (receive->done() && tag.ParseFromString(receive->message().meta) &&
          deliveries_.Classify(tag) == DeliveryTracker::Order::kNext) {
        return true;
      }
    }
    return outcome_.has_value();
  });
}

absl::Status JobConsumer::WaitUntil(const WaitLimit& wait_limit,
                                    absl::FunctionRef<bool()> is_ready) {
  const std::stop_callback on_cancel(wait_limit.cancel, [this] {
    const ProgressEngine::Lock engine(*host_.engine());
    waiters_->Wake();
  });
  for (bool in_time = true;;) {
    std::shared_ptr<Signal<bool>> signal;
    {
      const MutexLock lock(mutex_);
      if (outcome_) return absl::OkStatus();
      const ProgressEngine::Lock engine(*host_.engine());
      if (wait_limit.cancel.stop_requested()) return absl::CancelledError("cancelled");
      const bool ready = is_ready();
      if (outcome_ || deliveries_.has_unreported_ends()) report_due_.notify_one();
      if (ready) return absl::OkStatus();
      if (!in_time) {
        return Error(absl::StatusCode::kDeadlineExceeded, "no element came in time",
                     waiting_for_.empty() ? "" : ": ", waiting_for_);
      }
      if (waiters_->signal == nullptr)
        *waiters_ = {std::make_shared<Signal<bool>>(host_.engine()), Now()};
      signal = waiters_->signal;
    }
    in_time = signal->Wait(TimeUntil(wait_limit.deadline)).ok() && Now() < wait_limit.deadline;
  }
}

absl::Status JobConsumer::PostReceives() {
  Rendezvous* rendezvous = session_.port->rendezvous();
  if (rendezvous == nullptr) return session_.port->ending();
  const Key key = KeyOfConsumer(id_);
  while (std::ssize(receives_) < options_.prefetch) {
    auto receive =
        std::make_shared<ReceiveOperation>(host_.engine(), Key(key), host_.allocation_limit());
    FERRY_RETURN_IF_ERROR(
        rendezvous->Receive(*receive, {.source = kAny, .step = key.step, .device = options_.device},
                            absl::InfiniteDuration()));
    if (!receive->done())
      receive->Then([waiters = waiters_]() REQUIRES_ENGINE { waiters->Wake(); });
    receives_.push_back(std::move(receive));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<Element>> JobConsumer::TakeArrived(bool take_element) {
  using enum DeliveryTracker::Order;
  while (true) {
    FERRY_RETURN_IF_ERROR(PostReceives());
    v1::ElementTag tag;
    DeliveryTracker::Order order = kDuplicate;
    size_t early = 0;
    const auto found = std::find_if(
        receives_.begin(), receives_.end(),
        [&](const auto& receive) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) REQUIRES_ENGINE {
          if (!receive->done()) return false;
          const bool came = receive->status().ok() && tag.ParseFromString(receive->message().meta);
          order = came ? deliveries_.Classify(tag) : kDuplicate;
          early += order == kEarly ? 1 : 0;
          return order == kDuplicate ||
                 (order == kNext && (take_element || tag.end_of_attempt() != 0));
        });
    if (found == receives_.end()) {
      // The element before an early one is still on its way, unless early ones fill every receive.
      if (early < receives_.size()) return std::nullopt;
      receives_.clear();
      continue;
    }
    const std::shared_ptr<ReceiveOperation> receive = std::move(*found);
    receives_.erase(found);
    if (!receive->status().ok() && !IsSendersFault(receive->status())) return receive->status();
    if (order == kDuplicate) continue;
    deliveries_.Take(tag);
    if (tag.end_of_attempt() != 0) continue;
    PostReceives().IgnoreError();  // The next call meets the error again.
    return ElementOf(receive->message(), tag);
  }
}

void JobConsumer::TakeEnds() {
  if (outcome_) return;
  if (const auto taken = TakeArrived(/*take_element=*/false); !taken.ok()) End(taken.status());
}

void JobConsumer::End(const absl::Status& outcome) {
  if (!outcome_) outcome_ = outcome;
  waiters_->Wake();
}

// The master.

void JobConsumer::ReportUntil(const std::stop_token& stop) {
  const auto has_failed = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return outcome_ && !outcome_->ok();
  };
  while (true) {
    {
      const MutexLock lock(mutex_);
      report_due_.wait_for(mutex_, stop, kReportInterval,
                           [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
                             return has_failed() || deliveries_.has_unreported_ends();
                           });
      if (has_failed() || stop.stop_requested()) break;
    }
    const absl::Status status = Report(/*leaving=*/false, {Now() + kReportTimeout, stop});
    if (absl::IsAborted(status)) break;
    if (!status.ok()) WaitLimit{.cancel = stop}.Pause(kReportInterval);
  }
  Report(/*leaving=*/true, {Now() + kLeaveTimeout}).IgnoreError();
}

absl::Status JobConsumer::Report(bool leaving, const WaitLimit& wait_limit) {
  v1::ConsumeJobRequest request;
  *request.mutable_caller() = host_.caller();
  request.set_job(job_.id());
  request.set_consumer(id_);
  request.set_max_tasks(options_.max_tasks);
  request.set_epochs(options_.last_epoch ? *options_.last_epoch + 1U : job_.spec().epochs());
  request.set_leaving(leaving);
  {
    const MutexLock lock(mutex_);
    request.set_attached(attached_);
    const ProgressEngine::Lock engine(*host_.engine());
    TakeEnds();
    deliveries_.AddTo(request);
    request.set_starving(waiters_->signal != nullptr && Now() - waiters_->since > kStarvingAfter);
  }
  const auto response = host_.master().Call(request, wait_limit);

  const MutexLock lock(mutex_);
  waiting_for_ = response.ok() ? response->waiting_for() : std::string(response.status().message());
  if (response.ok()) {
    attached_ = true;
    deliveries_.Confirm(request, response->first_open_turn());
  }
  if (!outcome_ && (response.ok() ? response->ended() : absl::IsAborted(response.status()))) {
    const ProgressEngine::Lock engine(*host_.engine());
    End(response.status());
  }
  return response.status();
}

}  // namespace tensorferry
