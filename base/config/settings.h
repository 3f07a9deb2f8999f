// The one table of what flags and TENSORFERRY_* variables set in a worker's, master's or client's
// options. The command makes its flags from it, and the options' defaults read their variables by
// it. Credentials are apart: see Credentials::FromEnvironment.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace tensorferry {

struct ClientOptions;
struct MasterOptions;
struct WorkerOptions;

// Which subcommands have a flag. A subcommand with one scope also has the flags of all earlier
// ones.
enum class FlagScope { kRdma, kNetwork, kNamedWorker, kServer };

template <typename Options>
struct Setting {  // One row of the table.
  FlagScope scope;
  const char* flag;        // Such as "--data-interface".
  const char* value_name;  // Null for a switch.
  const char* help;
  std::function<absl::Status(const std::string& text, Options& options)> set;
  std::function<bool(Options a, Options b)> is_same_in;
};

// TENSORFERRY_DATA_INTERFACE for "--data-interface" or "data-interface".
std::string VariableOf(const std::string& flag);

// These exist for WorkerOptions, MasterOptions and ClientOptions.

template <typename Options>
const std::vector<Setting<Options>>& SettingsOf();

// The defaults, without the table's variables.
template <typename Options>
Options BuiltIn();
template <>
WorkerOptions BuiltIn();
template <>
MasterOptions BuiltIn();
template <>
ClientOptions BuiltIn();

// Reports a malformed variable, unless the caller has set that option to a value of its own.
template <typename Options>
absl::Status CheckVariables(const Options& options);

}  // namespace tensorferry
