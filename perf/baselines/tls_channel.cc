#include <openssl/err.h>
#include <openssl/ssl.h>

#include "perf/baselines/channel.h"

namespace tensorferry::baselines {
namespace {

// A record has at most 16 KiB, and by default a system call or two of its own.
// Larger buffers were no faster.
constexpr size_t kReadAhead = 64 << 10;
constexpr long kWriteBehind = 256 << 10;

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

void CheckTls(bool succeeded, const std::string& action) {
  if (succeeded) return;
  const char* reason = ERR_reason_error_string(ERR_get_error());
  throw std::runtime_error("OpenSSL cannot " + action + ": " +
                           (reason ? reason : "the connection failed"));
}

// Nobody verifies it: only the records are measured.
void UseNewCertificate(SSL_CTX* context) {
  const Owned<EVP_PKEY_CTX> maker(EVP_PKEY_CTX_new_id(EVP_PKEY_ED25519, nullptr),
                                  EVP_PKEY_CTX_free);
  EVP_PKEY* made = nullptr;
  CheckTls(
      maker && EVP_PKEY_keygen_init(maker.get()) == 1 && EVP_PKEY_keygen(maker.get(), &made) == 1,
      "make a key");
  const Owned<EVP_PKEY> key(made, EVP_PKEY_free);
  const Owned<X509> certificate(X509_new(), X509_free);
  CheckTls(certificate && X509_gmtime_adj(X509_getm_notBefore(certificate.get()), 0) &&
               X509_gmtime_adj(X509_getm_notAfter(certificate.get()), 3600) &&
               X509_set_pubkey(certificate.get(), key.get()) == 1 &&
               X509_sign(certificate.get(), key.get(), nullptr) > 0 &&
               SSL_CTX_use_certificate(context, certificate.get()) == 1 &&
               SSL_CTX_use_PrivateKey(context, key.get()) == 1,
           "make a certificate");
}

Owned<SSL> NewConnection(bool is_server) {
  const Owned<SSL_CTX> context(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  CheckTls(context && SSL_CTX_set_min_proto_version(context.get(), TLS1_3_VERSION) == 1 &&
               SSL_CTX_set_ciphersuites(context.get(), "TLS_AES_128_GCM_SHA256") == 1,
           "use TLS 1.3 with AES-128-GCM");
  SSL_CTX_set_read_ahead(context.get(), 1);
  SSL_CTX_set_default_read_buffer_len(context.get(), kReadAhead);
  if (is_server) UseNewCertificate(context.get());
  return {SSL_new(context.get()), SSL_free};
}

class TlsChannel : public Channel {
 public:
  TlsChannel(int socket, bool is_server) : Channel(socket), tls_(NewConnection(is_server)) {
    BIO* buffer = BIO_new(BIO_f_buffer());
    CheckTls(tls_ && buffer && BIO_set_write_buffer_size(buffer, kWriteBehind) == 1, "start");
    SSL_set_bio(tls_.get(), BIO_new_socket(socket, BIO_NOCLOSE),
                BIO_push(buffer, BIO_new_socket(socket, BIO_NOCLOSE)));
    CheckTls((is_server ? SSL_accept : SSL_connect)(tls_.get()) == 1, "shake hands");
  }

  ~TlsChannel() override { SSL_shutdown(tls_.get()); }

  void Send(std::span<const std::byte> bytes) override {
    size_t count = 0;
    CheckTls(SSL_write_ex(tls_.get(), bytes.data(), bytes.size(), &count) == 1 &&
                 BIO_flush(SSL_get_wbio(tls_.get())) == 1,
             "send");
  }

  bool Receive(std::span<std::byte> bytes) override {
    for (size_t count = 0; !bytes.empty(); bytes = bytes.subspan(count)) {
      if (SSL_read_ex(tls_.get(), bytes.data(), bytes.size(), &count) == 1) continue;
      CheckTls(SSL_get_error(tls_.get(), 0) == SSL_ERROR_ZERO_RETURN, "receive");
      return false;
    }
    return true;
  }

 private:
  const Owned<SSL> tls_;
};

}  // namespace

std::unique_ptr<Channel> MakeTlsChannel(int socket, bool is_server) {
  return std::make_unique<TlsChannel>(socket, is_server);
}

}  // namespace tensorferry::baselines
