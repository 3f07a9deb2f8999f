#include "control/security/trust.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <unistd.h>

#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include <grpcpp/grpcpp.h>

#include "base/limits.h"
#include "base/system.h"
#include "control/security/tls.h"
#include "control/security/token_identity.h"

namespace tensorferry {
namespace {

constexpr char kTokenKey[] = "ferry-token-bin";
constexpr char kNeedsToken[] = "it needs a token: set TENSORFERRY_TOKEN or --token-file";
constexpr char kWrongToken[] = "the token is wrong";
constexpr size_t kMaxTokenSize = 4096;  // gRPC takes 8 KiB of headers.
constexpr size_t kMaxFileSize = 4 << 20;

// Empty for an empty path. Errors leave the path out if it may be the secret itself, given by
// mistake.
absl::StatusOr<std::string> ReadFile(const char* what, const std::string& path, bool is_secret) {
  if (path.empty()) return "";
  const size_t slash = path.rfind('/');
  const bool is_path =
      slash != std::string::npos && slash > 0 && access(path.substr(0, slash).c_str(), F_OK) == 0;
  const std::string name = absl::StrCat(what, is_secret && !is_path ? "" : " " + Quoted(path));
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text;
  std::array<char, 4096> block{};
  while (text.size() <= kMaxFileSize) {
    const ssize_t count = file.valid() ? read(file.get(), block.data(), block.size()) : -1;
    if (count < 0) return Invalid(ErrnoError(absl::StrCat("cannot read ", name)).message());
    if (count > 0) {
      text.append(block.data(), count);
      continue;
    }
    const absl::string_view content =
        absl::StripAsciiWhitespace(absl::StripPrefix(text, "\xef\xbb\xbf"));
    if (content.empty()) return Invalid(name, " is empty");
    return absl::StrCat(content, "\n");
  }
  return Invalid(name, " is larger than ", FormatByteSize(kMaxFileSize));
}

}  // namespace

absl::StatusOr<std::string> LoadToken(const Credentials& credentials) {
  if (!credentials.token.empty() && !credentials.token_file.empty()) {
    return Invalid("give a token or a token file, not both");
  }
  FERRY_ASSIGN_OR_RETURN(const std::string stored,
                         ReadFile("the token file", credentials.token_file, /*is_secret=*/true));
  std::string token(absl::StripAsciiWhitespace(credentials.token + stored));
  if (token.empty() && !credentials.token.empty()) return Invalid("the token is only white space");
  FERRY_RETURN_IF_ERROR(CheckSize("the token", token.size(), kMaxTokenSize));
  return token;
}

absl::StatusOr<Trust> Trust::Load(const Credentials& credentials, Role role, bool insecure) {
  const TlsOptions& tls = credentials.tls;
  Trust trust;
  trust.insecure_ = insecure;
  FERRY_ASSIGN_OR_RETURN(trust.token_, LoadToken(credentials));
  trust.mutual_ = tls.mutual;
  trust.server_name_ = tls.server_name;
  if ((tls.ca + tls.cert + tls.key + tls.server_name).empty() && !tls.mutual) {
    if (trust.token_.empty()) return trust;
    FERRY_ASSIGN_OR_RETURN(TokenIdentity identity, IdentityOfToken(trust.token_));
    trust.tls_ = Tls::kFromToken;
    trust.server_name_ = kTokenServerName;
    trust.ca_ = std::move(identity.authority);
    trust.cert_ = std::move(identity.cert);
    trust.key_ = std::move(identity.key);
    return trust;
  }
  trust.tls_ = Tls::kFromFiles;

  if (tls.cert.empty() != tls.key.empty())
    return Invalid("a TLS certificate and its key go together");
  if (tls.mutual && (tls.ca.empty() || tls.cert.empty())) {
    return Invalid("mutual TLS needs an authority (--tls-ca), a certificate and its key");
  }
  if (role == Role::kServes && tls.cert.empty()) {
    return Invalid("with TLS, masters and workers need a certificate and its key (--tls-cert, ",
                   "--tls-key), since both take calls");
  }
  FERRY_ASSIGN_OR_RETURN(trust.ca_, ReadFile("the TLS authority", tls.ca, false));
  FERRY_ASSIGN_OR_RETURN(trust.cert_, ReadFile("the TLS certificate", tls.cert, false));
  FERRY_ASSIGN_OR_RETURN(trust.key_, ReadFile("the TLS key", tls.key, true));
  FERRY_RETURN_IF_ERROR(CheckPem({trust.ca_, trust.cert_, trust.key_}, tls));
  return trust;
}

absl::Status Trust::CheckMayListenOn(const std::string& address, std::string_view what) const {
  if (insecure_ || authenticates() || IsLoopback(address)) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition, Absl(what),
               " would let anyone on that network in; set a token (TENSORFERRY_TOKEN or ",
               "--token-file) or mutual TLS, or if the network is trusted, say so with --insecure ",
               "or the option `insecure`");
}

std::shared_ptr<grpc::ChannelCredentials> Trust::ForChannel(
    const HostPort& server, grpc::ChannelArguments& arguments) const {
  if (server_name_.empty()) arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, server.ToString());
  if (!encrypts()) return grpc::InsecureChannelCredentials();
  if (!server_name_.empty()) arguments.SetSslTargetNameOverride(server_name_);
  if (tls_ == Tls::kFromToken) return grpc::SslCredentials({ca_, "", ""});
  return grpc::SslCredentials({ca_, key_, cert_});
}

// A token implies TLS, and gRPC starts no call before the server has proved its identity.
void Trust::Sign(grpc::ClientContext& call) const {
  if (!token_.empty()) call.AddMetadata(kTokenKey, token_);
}

std::shared_ptr<grpc::ServerCredentials> Trust::ForServer() const {
  if (!encrypts()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options(
      mutual_ ? GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY
              : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE);
  options.pem_root_certs = ca_;
  options.pem_key_cert_pairs.push_back({key_, cert_});
  return grpc::SslServerCredentials(options);
}

absl::Status Trust::CheckToken(const grpc::ServerContext& call) const {
  if (token_.empty()) return absl::OkStatus();
  const auto shown = call.client_metadata().find(kTokenKey);
  if (shown == call.client_metadata().end()) return absl::UnauthenticatedError(kNeedsToken);
  return SameSecret({shown->second.data(), shown->second.size()}, token_)
             ? absl::OkStatus()
             : absl::UnauthenticatedError(kWrongToken);
}

absl::Status Trust::Diagnose(const std::string& host, const HostPort& address,
                             const WaitLimit& wait_limit) const {
  const TlsTrial trial =
      TryTls(address, server_name_.empty() ? host : server_name_, {ca_, cert_, key_},
             /*system_ca=*/tls_ == Tls::kFromFiles, wait_limit);
  const auto because = [](const auto&... parts) {
    return Error(absl::StatusCode::kUnauthenticated, parts...);
  };
  if (trial.outcome == TlsTrial::kUnknown) return absl::OkStatus();
  if (trial.outcome == TlsTrial::kNotTls) {
    if (tls_ == Tls::kNone) return absl::OkStatus();
    if (tls_ == Tls::kFromFiles) return because("it does not use TLS");
    return because("it has no token, or is of an older release: give both ends the same token ",
                   "and release, or neither a token");
  }
  // Anyone can claim this issuer, so it only chooses the message.
  const bool has_only_token = trial.issuer == kTokenAuthorityName;
  if (tls_ == Tls::kNone) {
    if (trial.outcome != TlsTrial::kServerRejected) return absl::OkStatus();  // It was cut short.
    return has_only_token
               ? because(kNeedsToken)
               : because("it uses TLS: give its authority with --tls-ca or TENSORFERRY_TLS_CA");
  }
  if (tls_ == Tls::kFromToken) {
    if (trial.outcome != TlsTrial::kServerRejected) return absl::OkStatus();
    return has_only_token
               ? because(kWrongToken)
               : because("it has a TLS certificate of its own, so a token is not enough: ",
                         "give its authority with --tls-ca or TENSORFERRY_TLS_CA");
  }
  if (trial.outcome == TlsTrial::kServerRejected) {
    return has_only_token ? because("it has a token and no TLS settings: give this end only that ",
                                    "token, without --tls-* or TENSORFERRY_TLS_*")
                          : because("its TLS certificate is not accepted: ", trial.detail);
  }
  if (trial.outcome != TlsTrial::kCallerRejected) return absl::OkStatus();
  return cert_.empty()
             ? because("it wants a TLS certificate from its callers (--tls-cert, --tls-key)")
             : because("it does not accept this end's TLS certificate");
}

// Both parts have a fixed size and the digest is cut short, so a plain hash is a sound MAC. A
// master derives one for each pair of members, and HMAC takes several times as long.
std::string LinkSecret(std::string_view key, uint64_t dialler) {
  constexpr size_t kSecretSize = 16;
  std::string input(key);
  input.append(reinterpret_cast<const char*>(&dialler), sizeof(dialler));
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  if (EVP_Digest(input.data(), input.size(), digest.data(), nullptr, EVP_sha256(), nullptr) != 1) {
    return RandomBytes(kSecretSize);  // It matches nothing.
  }
  return {digest.begin(), digest.begin() + kSecretSize};
}

}  // namespace tensorferry
