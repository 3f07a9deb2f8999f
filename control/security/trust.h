#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"

#include "base/clock.h"
#include "base/net/network.h"
#include "tensorferry/options.h"

namespace grpc {
class ChannelArguments;
class ChannelCredentials;
class ClientContext;
class ServerContext;
class ServerCredentials;
}  // namespace grpc

namespace tensorferry {

// The credentials and access policy of every channel and server. It is immutable, and each user
// keeps a copy. Its errors never contain a secret.
class Trust {
 public:
  enum class Role { kCallsOnly, kServes };

  // Neither token nor TLS.
  Trust() = default;
  // Reads and checks the files. A token without TLS settings brings TLS of its own. `insecure`
  // waives CheckMayListenOn, and the checks of users.
  static absl::StatusOr<Trust> Load(const Credentials& credentials, Role role,
                                    bool insecure = false);

  // Whether calls travel in TLS, as they do with a token or TLS settings.
  bool encrypts() const { return tls_ != Tls::kNone; }
  // Whether a server knows its callers to be of the cluster.
  bool authenticates() const { return !token_.empty() || mutual_; }
  // If not, a server takes calls either only from its own user and root, or from anyone.
  bool checks_calling_user() const { return !authenticates() && !insecure_; }
  bool admits_anyone() const { return !authenticates() && insecure_; }
  // Whether a caller likewise checks a server on loopback. With TLS the certificate does that.
  bool checks_serving_user() const { return checks_calling_user() && !encrypts(); }
  // `address` is numeric; `what` is for the error.
  absl::Status CheckMayListenOn(const std::string& address, std::string_view what) const;

  // TLS expects the host of `server` in its certificate, unless the options name another.
  std::shared_ptr<grpc::ChannelCredentials> ForChannel(const HostPort& server,
                                                       grpc::ChannelArguments& arguments) const;
  void Sign(grpc::ClientContext& call) const;
  std::shared_ptr<grpc::ServerCredentials> ForServer() const;
  absl::Status CheckToken(const grpc::ServerContext& call) const;

  // Returns an error if TLS or the token is why `host` cannot be called at the numeric `address`.
  // It may block for two seconds, and never sends the token.
  absl::Status Diagnose(const std::string& host, const HostPort& address,
                        const WaitLimit& wait_limit) const;

 private:
  enum class Tls : uint8_t { kNone, kFromToken, kFromFiles };

  std::string token_;
  Tls tls_ = Tls::kNone;
  bool mutual_ = false;
  bool insecure_ = false;
  std::string server_name_;
  // PEM.
  std::string ca_;
  std::string cert_;
  std::string key_;
};

// Empty if there is none.
absl::StatusOr<std::string> LoadToken(const Credentials& credentials);

// What the worker `dialler` must show to open a link to the worker whose key is `key`.
std::string LinkSecret(std::string_view key, uint64_t dialler);
inline constexpr size_t kWorkerKeySize = 32;

}  // namespace tensorferry
