#pragma once

namespace tensorferry {

// Finds how many streams on each route help. More do where a cloud caps each flow, the round trip
// is long, or one core is the limit. Elsewhere they only lengthen the queue that small messages
// wait in. Nothing but a trial tells these apart, so it tries twice or half as many now and then.
class StreamCount {
 public:
  explicit StreamCount(int first = 1) : settled_(first), count_(first) {}

  int count() const { return count_; }
  // `rate` is that of one period in which the link had work and count() did not change.
  void OnPeriod(double rate);

 private:
  void BeginTrial();

  int settled_;
  int count_;
  double settled_rate_ = 0;
  bool trying_more_ = true;
  bool warming_up_ = true;  // New connections start slowly, and dropped ones still deliver.
  int periods_to_wait_ = 0;
  int backoff_ = 0;
};

}  // namespace tensorferry
