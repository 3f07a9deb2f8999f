#include "perf/scenarios/scenarios.h"

int main(int argc, char** argv) {
  using namespace tensorferry;
  using namespace tensorferry::scenarios;
  return RunSubcommand(
      argc, argv,
      {{"scatter", +[](const std::string& transport) { return MeasureScatter(transport, false); }},
       {"scatter-mapped", +[] { return MeasureScatter("shm", true); }},
       {"mapped", MeasureMapped},
       {"sync", +[](const std::string& transport) { return MeasureSync(transport, false); }},
       {"reshard", +[](const std::string& transport) { return MeasureSync(transport, true); }},
       {"fan-out", MeasureFanOut},
       {"planning", MeasurePlanning},
       {"snapshot", MeasureSnapshot},
       {"graph-move", MeasureGraphMove},
       {"graph-step", MeasureTrivialStep},
       {"graph-large", MeasureLargeGraph},
       {"elements", MeasureElements},
       {"dispatch", +[] { return MeasureDispatch(/*has_consumers=*/true); }},
       {"dispatch-batch", +[] { return MeasureDispatch(/*has_consumers=*/false); }},
       {"job-large", MeasureLargeJob},
       {"many", MeasureMany},
       {"exchange", Exchange},
       {"recording", MeasureMonitoringOverhead},
       {"serve-master", MasterProcess::Serve},
       {"serve-echo", ServeEcho},
       {"serve-elements", ServeElements},
       {"serve-graph", ServeGraph},
       {"serve-blocks", ServeBlocks},
       {"serve-mapped", ServeMapped},
       {"serve-trainer", ServeTrainer},
       {"serve-rollout", ServeRollout}},
      "scenarios scatter|sync|reshard|fan-out|graph-move|graph-step|elements TRANSPORT, "
      "scenarios scatter-mapped|planning|snapshot|graph-large|dispatch|dispatch-batch|job-large, "
      "scenarios mapped empty|snapshot, "
      "scenarios many tensors|keys|sessions COUNT, "
      "scenarios recording TRANSPORT BYTES, "
      "or scenarios exchange TRANSPORT eager|announced|metered|traced BYTES COUNT");
}
