#pragma once

#include <prometheus/metric_family.h>

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tensorferry {

// Builds the response to one Prometheus scrape. Not thread-safe.
class MetricsPage {
 public:
  using Labels = std::vector<std::pair<std::string_view, std::string_view>>;

  explicit MetricsPage(std::string prefix) : prefix_(std::move(prefix)) {}

  // Each begins a metric, to which the samples that follow belong.
  MetricsPage& Counter(const char* name, const char* help) {
    return Begin(name, help, Type::Counter);
  }
  MetricsPage& Gauge(const char* name, const char* help) { return Begin(name, help, Type::Gauge); }
  MetricsPage& Histogram(const char* name, const char* help) {
    return Begin(name, help, Type::Histogram);
  }

  void Add(uint64_t value, const Labels& labels = {});
  // Adds a histogram. Each bucket's bound is twice the one before, but the last has none.
  void Add(std::span<const uint64_t> buckets, double first_bound, double sum, const Labels& labels);

  // In Prometheus's text format.
  std::string ToText() const;

 private:
  using Type = prometheus::MetricType;

  MetricsPage& Begin(const char* name, const char* help, Type type);
  prometheus::ClientMetric& AddSample(const Labels& labels);

  const std::string prefix_;
  std::vector<prometheus::MetricFamily> families_;
};

}  // namespace tensorferry
