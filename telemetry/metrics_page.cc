#include "telemetry/metrics_page.h"

#include <prometheus/text_serializer.h>

#include <cmath>
#include <limits>

#include "base/text.h"

namespace tensorferry {

MetricsPage& MetricsPage::Begin(const char* name, const char* help, Type type) {
  families_.push_back({prefix_ + name, help, type, {}});
  return *this;
}

prometheus::ClientMetric& MetricsPage::AddSample(const Labels& labels) {
  prometheus::ClientMetric& sample = families_.back().metric.emplace_back();
  for (const auto& [name, value] : labels) {
    // One label that is not UTF-8 would fail the whole scrape.
    sample.label.push_back(
        {std::string(name), IsUtf8(value) ? std::string(value) : Printable(value)});
  }
  return sample;
}

void MetricsPage::Add(uint64_t value, const Labels& labels) {
  prometheus::ClientMetric& sample = AddSample(labels);
  sample.counter.value = sample.gauge.value = static_cast<double>(value);
}

void MetricsPage::Add(std::span<const uint64_t> buckets, double first_bound, double sum,
                      const Labels& labels) {
  prometheus::ClientMetric::Histogram& histogram = AddSample(labels).histogram;
  histogram.sample_sum = sum;
  for (size_t i = 0; i < buckets.size(); ++i) {
    histogram.sample_count += buckets[i];
    const double bound = i + 1 < buckets.size() ? std::ldexp(first_bound, static_cast<int>(i))
                                                : std::numeric_limits<double>::infinity();
    histogram.bucket.push_back({histogram.sample_count, bound});
  }
}

std::string MetricsPage::ToText() const {
  return prometheus::TextSerializer().Serialize(families_);
}

}  // namespace tensorferry
