#include <cstdio>

#include "perf/scenarios/scenarios.h"

int main(int argc, char** argv) try {
  using namespace tensorferry::scenarios;
  setenv("TENSORFERRY_LOG_LEVEL", "error", 0);  // Helpers are killed when they are done.
  const std::vector<std::string> words(argv + 1, argv + argc);
  const auto is = [&](const char* role, size_t arguments) {
    return words.size() == arguments + 1 && words[0] == role;
  };
  const auto print = [](const nlohmann::json& figures) { std::puts(figures.dump().c_str()); };
  if (is("scatter", 1)) {
    print(MeasureScatter(words[1]));
  } else if (is("sync", 1) || is("reshard", 1)) {
    print(MeasureSync(words[1], is("reshard", 1)));
  } else if (is("fan-out", 1)) {
    print(MeasureFanOut(words[1]));
  } else if (is("planning", 0)) {
    print(MeasurePlanning());
  } else if (is("snapshot", 0)) {
    print(MeasureSnapshot());
  } else if (is("graph-move", 1)) {
    print(MeasureGraphMove(words[1]));
  } else if (is("graph-step", 1)) {
    print(MeasureTrivialStep(words[1]));
  } else if (is("graph-large", 0)) {
    print(MeasureLargeGraph());
  } else if (is("elements", 1)) {
    print(MeasureElements(words[1]));
  } else if (is("dispatch", 0) || is("dispatch-batch", 0)) {
    print(MeasureDispatch(is("dispatch", 0)));
  } else if (is("job-large", 0)) {
    print(MeasureLargeJob());
  } else if (is("many", 2)) {
    print(MeasureMany(words[1], std::stoi(words[2])));
  } else if (is("exchange", 4)) {
    Exchange(words[1], words[2], std::stoi(words[3]), std::stoi(words[4]));
  } else if (is("recording", 2)) {
    print(MeasureRecording(words[1], std::stoi(words[2])));
  } else if (is("serve-echo", 3)) {
    ServeEcho(words[1], words[2], std::stoi(words[3]));
  } else if (is("serve-elements", 2)) {
    ServeElements(words[1], words[2]);
  } else if (is("serve-dispatcher", 1)) {
    ServeDispatcher(words[1]);
  } else if (is("serve-graph", 1)) {
    ServeGraph(words[1]);
  } else if (is("serve-blocks", 2)) {
    ServeBlocks(words[1], words[2]);
  } else if (is("serve-trainer", 5)) {
    ServeTrainer(words[1], words[2], std::stoi(words[3]), std::stoi(words[4]), std::stoi(words[5]));
  } else if (is("serve-rollout", 4)) {
    ServeRollout(words[1], words[2], std::stoi(words[3]), std::stoi(words[4]));
  } else {
    throw std::runtime_error(
        "usage: scenarios scatter|sync|reshard|fan-out|graph-move|graph-step|elements TRANSPORT, "
        "scenarios planning|snapshot|graph-large|dispatch|dispatch-batch|job-large, "
        "scenarios many tensors|keys|sessions COUNT, "
        "scenarios recording TRANSPORT BYTES, "
        "or scenarios exchange TRANSPORT eager|announced|metered|traced BYTES COUNT");
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "scenarios: %s\n", error.what());
  return 1;
}
