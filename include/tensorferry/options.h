// Options that several classes share.
#pragma once

#include <map>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/time/time.h"

#include "tensorferry/export.h"

namespace tensorferry {

inline constexpr int kDefaultMasterPort = 7420;
inline constexpr absl::Duration kDefaultTimeout = absl::Seconds(600);

// Bounds a blocking call.
struct CallOptions {
  // Unset: the worker's or client's own. absl::InfiniteDuration(): never.
  std::optional<absl::Duration> timeout = {};
  std::stop_token cancel = {};
};

// Paths of PEM files. TLS is on once any of the three is set.
struct TlsOptions {
  std::string ca = {};  // Who signs the other ends' certificates. Unset: the system's authorities.
  std::string cert = {};  // With its key. Masters and workers need one; a client only if `mutual`.
  std::string key = {};
  // The name that every server's certificate must have. Unset: the host that was dialled.
  std::string server_name = {};
  bool mutual = false;  // Whether callers must show a certificate from `ca`.
};

// What guards both planes. Give the master, its workers and its clients the same.
struct Credentials {
  // From TENSORFERRY_TOKEN, _TOKEN_FILE, _TLS_CA, _TLS_CERT, _TLS_KEY, _TLS_SERVER_NAME and
  // _TLS_MUTUAL.
  TENSORFERRY_API static Credentials FromEnvironment();

  // A shared secret, or a file that holds it. White space around it does not count.
  std::string token = {};
  std::string token_file = {};
  TlsOptions tls = {};
};

// Fixed by whoever creates the session.
struct SessionOptions {
  // Device filters, such as "/job:trainer" or "/gpu:*". Each registered worker with a matching
  // device becomes a member, with the devices that match.
  std::vector<std::string> filters = {};
  // Whether each member keeps this session's resources apart, and drops them with the session.
  bool isolated = true;
  // Whether one member's death ends the session for all.
  bool fail_fast = false;
  // The session is collected once nobody has held it for this long. Unset: the master's default.
  std::optional<absl::Duration> lease = {};
  // The session's own names for workers, each with that worker's address or registered name:
  // {{"ps/0", "10.0.0.5:7001"}, {"ps/1", "pool/7"}}. Creating waits for these workers and takes no
  // others; `filters` then apply to the new names.
  std::map<std::string, std::string> cluster = {};
};

}  // namespace tensorferry
