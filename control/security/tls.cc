#include "control/security/tls.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/net/child_sockets.h"
#include "base/status.h"
#include "base/text.h"

namespace tensorferry {
namespace {

Owned<BIO> Reader(std::string_view text) {
  return {BIO_new_mem_buf(text.empty() ? "" : text.data(), static_cast<int>(text.size())),
          BIO_free_all};
}

// Without this callback, OpenSSL would ask for a password on the terminal.
int NoPassword(char*, int, int, void*) { return -1; }

std::vector<Owned<X509>> Certificates(std::string_view pem) {
  std::vector<Owned<X509>> all;
  const Owned<BIO> reader = Reader(pem);
  while (X509* next = PEM_read_bio_X509(reader.get(), nullptr, NoPassword, nullptr)) {
    all.emplace_back(next, X509_free);
  }
  ERR_clear_error();
  return all;
}

Owned<EVP_PKEY> PrivateKey(std::string_view pem) {
  Owned<EVP_PKEY> key(PEM_read_bio_PrivateKey(Reader(pem).get(), nullptr, NoPassword, nullptr),
                      EVP_PKEY_free);
  ERR_clear_error();
  return key;
}

Owned<SSL_CTX> CallerContext(const TlsPem& pem, bool system_ca) {
  Owned<SSL_CTX> context(SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
  if (context == nullptr) return context;
  if (pem.ca.empty() && system_ca) SSL_CTX_set_default_verify_paths(context.get());
  for (const Owned<X509>& authority : Certificates(pem.ca)) {
    X509_STORE_add_cert(SSL_CTX_get_cert_store(context.get()), authority.get());
  }
  const std::vector<Owned<X509>> chain = Certificates(pem.cert);
  if (chain.empty()) return context;
  SSL_CTX_use_certificate(context.get(), chain[0].get());
  for (size_t i = 1; i < chain.size(); ++i) SSL_CTX_add1_chain_cert(context.get(), chain[i].get());
  SSL_CTX_use_PrivateKey(context.get(), PrivateKey(pem.key).get());
  return context;
}

WaitLimit ForOneStep(const WaitLimit& wait_limit) {
  return {std::min(wait_limit.deadline, Now() + std::chrono::seconds(1)), wait_limit.cancel};
}

// Returns the events that came within the limit.
int AwaitEvents(int socket, short event, const WaitLimit& wait_limit) {
  constexpr int kCancelCheckMs = 20;
  pollfd watched{socket, event, 0};
  while (!wait_limit.exhausted()) {
    if (poll(&watched, 1, kCancelCheckMs) == 1) return watched.revents;
  }
  return 0;
}

std::string IssuerOfPeer(const SSL* tls) {
  const auto* chain = SSL_get_peer_cert_chain(tls);
  if (sk_X509_num(chain) < 1) return "";
  auto* issuer = X509_get_issuer_name(sk_X509_value(chain, 0));
  const int index = X509_NAME_get_index_by_NID(issuer, NID_commonName, -1);
  if (index < 0) return "";
  const ASN1_STRING* name = X509_NAME_ENTRY_get_data(X509_NAME_get_entry(issuer, index));
  const unsigned char* text = ASN1_STRING_get0_data(name);
  return {text, text + ASN1_STRING_length(name)};
}

enum class Ending { kGotData, kFailed, kSilent };

// Goes through memory, because OpenSSL's own writes to a closed socket raise SIGPIPE.
Ending ReadFirstByte(SSL* tls, int socket, const WaitLimit& wait_limit, std::string& first_bytes) {
  BIO* incoming = BIO_new(BIO_s_mem());
  BIO* outgoing = BIO_new(BIO_s_mem());
  SSL_set_bio(tls, incoming, outgoing);
  SSL_set_connect_state(tls);
  std::array<char, 16 << 10> block{};
  while (true) {
    const int result = SSL_read(tls, block.data(), 1);
    if (result > 0) return Ending::kGotData;
    if (SSL_get_error(tls, result) != SSL_ERROR_WANT_READ) return Ending::kFailed;
    for (int size = 0; (size = BIO_read(outgoing, block.data(), block.size())) > 0;) {
      if (AwaitEvents(socket, POLLOUT, wait_limit) == 0) return Ending::kSilent;
      send(socket, block.data(), size, MSG_NOSIGNAL);
    }
    if (AwaitEvents(socket, POLLIN, wait_limit) == 0) return Ending::kSilent;
    const ssize_t size = recv(socket, block.data(), block.size(), 0);
    if (size <= 0) return Ending::kFailed;
    if (first_bytes.empty()) first_bytes.assign(block.data(), size);
    BIO_write(incoming, block.data(), static_cast<int>(size));
  }
}

}  // namespace

absl::Status CheckPem(const TlsPem& pem, const TlsOptions& paths) {
  if (!pem.ca.empty() && Certificates(pem.ca).empty()) {
    return Invalid("the TLS authority ", Quoted(paths.ca), " holds no PEM certificate");
  }
  if (pem.cert.empty()) return absl::OkStatus();
  const std::string name = absl::StrCat("the TLS certificate ", Quoted(paths.cert));
  const std::vector<Owned<X509>> chain = Certificates(pem.cert);
  if (chain.empty()) return Invalid(name, " holds no PEM certificate");
  if (X509_cmp_current_time(X509_get0_notAfter(chain[0].get())) < 0) {
    return Invalid(name, " has expired");
  }
  const Owned<EVP_PKEY> key = PrivateKey(pem.key);
  if (key == nullptr) {
    return Invalid("the TLS key ", Quoted(paths.key), " holds no PEM key, or one with a password");
  }
  const bool fits = X509_check_private_key(chain[0].get(), key.get()) == 1;
  ERR_clear_error();
  return fits ? absl::OkStatus() : Invalid(name, " does not go with the key ", Quoted(paths.key));
}

TlsTrial TryTls(const HostPort& address, const std::string& name, const TlsPem& pem, bool system_ca,
                const WaitLimit& wait_limit) {
  const absl::StatusOr<FileDescriptor> socket = BeginConnecting(address);
  if (!socket.ok()) return {};
  CloseInChildren(socket->get());
  // Connect first: callers retry while nobody listens, and loading authorities is slow.
  if (AwaitEvents(socket->get(), POLLOUT, ForOneStep(wait_limit)) != POLLOUT) return {};
  const Owned<SSL_CTX> context = CallerContext(pem, system_ca);
  const Owned<SSL> tls(context != nullptr ? SSL_new(context.get()) : nullptr, SSL_free);
  if (tls == nullptr) return {};
  SSL_set_alpn_protos(tls.get(), reinterpret_cast<const unsigned char*>("\x02h2"), 3);
  if (X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(tls.get()), name.c_str()) != 1) {
    SSL_set1_host(tls.get(), name.c_str());
  }
  ERR_clear_error();
  std::string first_bytes;
  const Ending ending =
      ReadFirstByte(tls.get(), socket->get(), ForOneStep(wait_limit), first_bytes);
  ERR_clear_error();

  constexpr char kAlert = 0x15;
  constexpr char kHandshake = 0x16;
  if (first_bytes.empty() || first_bytes[0] == kAlert) return {};
  if (first_bytes[0] != kHandshake) return {TlsTrial::kNotTls};
  const std::string issuer = IssuerOfPeer(tls.get());
  if (const auto verdict = SSL_get_verify_result(tls.get()); verdict != X509_V_OK) {
    const bool misnamed =
        verdict == X509_V_ERR_HOSTNAME_MISMATCH || verdict == X509_V_ERR_IP_ADDRESS_MISMATCH;
    return {TlsTrial::kServerRejected, issuer,
            misnamed ? absl::StrCat("it is not for ", Quoted(name), " (see --tls-server-name)")
                     : absl::StrCat(X509_verify_cert_error_string(verdict), " (see --tls-ca)")};
  }
  if (ending == Ending::kSilent) return {};
  return {ending == Ending::kGotData ? TlsTrial::kWorks : TlsTrial::kCallerRejected, issuer};
}

}  // namespace tensorferry
