#include "perf/scale/scale.h"

int main(int argc, char** argv) {
  using namespace tensorferry;
  RaiseDescriptorLimit();
  return RunSubcommand(argc, argv,
                       {{"master", scale::MeasureMaster},
                        {"all-to-all", scale::MeasureAllToAll},
                        {"serve-master", MasterProcess::Serve},
                        {"serve-heartbeats", scale::ServeHeartbeats},
                        {"serve-all-to-all", scale::ServeAllToAll}},
                       "scale master | scale all-to-all WORKERS TRANSPORT");
}
