// What plain sockets achieve without Tensorferry, and a slow path to measure on. scripts/compare
// runs them.
#pragma once

#include "perf/common/harness.h"

namespace tensorferry::baselines {

// Moves one buffer into another process's again and again, over one connection on loopback.
// `method` is "send", "zerocopy", "splice" or "tls".
ResultRow MeasureStream(const std::string& method, int size);
// The main function of its child process.
void ServeStream(const std::string& method, int size, int port);

// Times round trips of 8 bytes to a ServeEcho.
ResultRow MeasureRoundTrips(const std::string& host, int port, int seconds);
void ServeEcho(const std::string& host, int port);

// Makes two TUN devices, prints a line, and passes each one's packets to the other after the delay.
// It ends with its standard input.
void RelayPackets(const std::string& first, const std::string& second, int delay_us);

}  // namespace tensorferry::baselines
