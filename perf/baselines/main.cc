#include <csignal>

#include "perf/baselines/baselines.h"

int main(int argc, char** argv) {
  using namespace tensorferry;
  using namespace tensorferry::baselines;
  std::signal(SIGPIPE, SIG_IGN);  // Neither splice nor OpenSSL can pass MSG_NOSIGNAL.
  return RunSubcommand(argc, argv,
                       {{"stream", MeasureStream},
                        {"serve-stream", ServeStream},
                        {"ping", MeasureRoundTrips},
                        {"echo", ServeEcho},
                        {"relay", RelayPackets}},
                       "baselines stream send|zerocopy|splice|tls BYTES, "
                       "baselines ping HOST PORT SECONDS, baselines echo HOST PORT, "
                       "or baselines relay DEVICE DEVICE MICROSECONDS");
}
