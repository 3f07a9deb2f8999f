// What the programs `scenarios`, `scale` and `baselines` share: main(), the result format, and
// their clusters.
#pragma once

#include <cstdio>
#include <functional>

#include <nlohmann/json.hpp>

#include "perf/common/process_group.h"
#include "perf/common/process_usage.h"
#include "perf/common/statistics.h"
#include "tensorferry/tensorferry.h"

namespace tensorferry {

// One measurement's figures by name. It is printed as `tensorferry bench --json` prints its rows,
// {"results": [row]}, which perf/compare/results.py reads. "targets_met": false fails the program.
using ResultRow = nlohmann::json;

// A function that the command line names, with its int and string parameters. A measurement returns
// a ResultRow, and the main function of a child process returns nothing.
struct Subcommand {
  template <typename Result, typename... Parameters>
  Subcommand(const char* word, Result (*function)(Parameters...))
      : name(word), arity(sizeof...(Parameters)), run([function](char** arguments) {
          return Call(function, arguments, std::index_sequence_for<Parameters...>());
        }) {}

  template <typename Result, typename... Parameters, size_t... kIndex>
  static bool Call(Result (*function)(Parameters...), [[maybe_unused]] char** arguments,
                   std::index_sequence<kIndex...>) {
    if constexpr (std::is_void_v<Result>) {
      function(Parse<Parameters>(arguments[kIndex])...);
      return true;
    } else {
      const ResultRow row = function(Parse<Parameters>(arguments[kIndex])...);
      std::printf("{\"results\": [%s]}\n", row.dump().c_str());
      return row.value("targets_met", true);
    }
  }

  template <typename Parameter>
  static auto Parse(const std::string& text) {
    if constexpr (std::is_same_v<Parameter, int>) {
      return std::stoi(text);
    } else {
      return text;
    }
  }

  std::string name;
  int arity;
  std::function<bool(char** arguments)> run;  // Returns whether it succeeded.
};

// Returns the exit status.
inline int RunSubcommand(int argc, char** argv, const std::vector<Subcommand>& subcommands,
                         const std::string& usage) try {
  setenv("TENSORFERRY_LOG_LEVEL", "error", 0);  // Killing a finished child would log warnings.
  for (const Subcommand& subcommand : subcommands) {
    if (argc == subcommand.arity + 2 && subcommand.name == argv[1])
      return subcommand.run(argv + 2) ? 0 : 1;
  }
  throw std::runtime_error("usage: " + usage);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s: %s\n", program_invocation_short_name, error.what());
  return 1;
}

inline Master StartMaster(const std::string& state_dir = MasterOptions().state_dir) {
  return Checked(
      Master::Start({.listen = "127.0.0.1:0", .credentials = {}, .state_dir = state_dir}));
}

// A master in a child process, and a client of it. The program lists Serve as "serve-master".
struct MasterProcess {
  explicit MasterProcess(const std::string& state_dir = MasterOptions().state_dir)
      : process(StartChild("serve-master", state_dir)) {}

  static void Serve(const std::string& state_dir) {
    const Master master = StartMaster(state_dir);
    SendLine(STDIN_FILENO, master.address());
    ReceiveLine(STDIN_FILENO);
  }

  std::unique_ptr<ChildProcess> process;
  const std::string address = ReadReply(*process);
  Client client = Checked(Client::Connect({.master = address, .credentials = {}}));
};

using AdjustOptions = std::function<void(WorkerOptions&)>;

inline Worker StartWorker(const std::string& name, const std::string& master,
                          const std::string& transport, const AdjustOptions& adjust = {}) {
  WorkerOptions options{.name = name,
                        .master = master,
                        .transport = Checked(ParseTransport(transport)),
                        .timeout = absl::Minutes(2),
                        .gpu = {.devices = std::vector<int>()},
                        .credentials = {}};
  if (adjust) adjust(options);
  return Checked(Worker::Start(options));
}

inline void CheckBytes(bool intact) {
  if (!intact) throw std::runtime_error("wrong bytes");
}

}  // namespace tensorferry
