#include "perf/scenarios/scenarios.h"

int main(int argc, char** argv) {
  using namespace tensorferry;
  using namespace tensorferry::scenarios;
  return RunSubcommand(
      argc, argv,
      {{"scatter", MeasureScatter},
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
       {"serve-trainer", ServeTrainer},
       {"serve-rollout", ServeRollout}},
      "scenarios scatter|sync|reshard|fan-out|graph-move|graph-step|elements TRANSPORT, "
      "scenarios planning|snapshot|graph-large|dispatch|dispatch-batch|job-large, "
      "scenarios many tensors|keys|sessions COUNT, "
      "scenarios recording TRANSPORT BYTES, "
      "or scenarios exchange TRANSPORT eager|announced|metered|traced BYTES COUNT");
}
