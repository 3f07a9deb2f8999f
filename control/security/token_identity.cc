#include "control/security/token_identity.h"

#include <openssl/crypto.h>
#include <openssl/ec.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <initializer_list>
#include <map>

#include "base/exhaustion.h"
#include "base/mutex.h"
#include "base/status.h"
#include "base/system.h"
#include "control/security/tls.h"

namespace tensorferry {
namespace {

constexpr char kScryptSalt[] = "tensorferry-token-authority-1";
constexpr uint64_t kScryptCost = 1 << 15;
constexpr uint64_t kScryptBlockSize = 8;
constexpr uint64_t kScryptMemoryLimit = 64 << 20;  // OpenSSL's default is just too little.

const unsigned char* Unsigned(const char* text) {
  return reinterpret_cast<const unsigned char*>(text);
}

// For the OpenSSL call that has just failed.
absl::Status DerivationError() {
  constexpr char kWhat[] = "cannot derive the TLS identity from the token";
  const auto error = ERR_get_error();
  ERR_clear_error();
  if (ERR_GET_REASON(error) == ERR_GET_REASON(ERR_R_MALLOC_FAILURE) || errno == ENOMEM) {
    return WithContext(kWhat, ExhaustionError(ENOMEM));
  }
  const char* reason = ERR_reason_error_string(error);
  return Error(absl::StatusCode::kFailedPrecondition, kWhat, ": OpenSSL says ",
               reason != nullptr ? reason : "nothing",
               "; if it lacks scrypt, as in FIPS mode, give certificates too (--tls-cert)");
}

// These return null, or empty text, if OpenSSL fails.

Owned<EVP_PKEY> AuthorityKey(const std::string& token) {
  // An ECPrivateKey (RFC 5915) on P-256. OpenSSL 1.1.1 and 3 share no other way to load a scalar.
  constexpr std::array<unsigned char, 7> kHead = {0x30, 0x31, 0x02, 0x01, 0x01, 0x04, 0x20};
  constexpr std::array<unsigned char, 12> kCurve = {0xa0, 0x0a, 0x06, 0x08, 0x2a, 0x86,
                                                    0x48, 0xce, 0x3d, 0x03, 0x01, 0x07};
  constexpr size_t kScalarSize = 32;
  std::array<unsigned char, kHead.size() + kScalarSize + kCurve.size()> der{};
  unsigned char* scalar = std::ranges::copy(kHead, der.data()).out;
  std::ranges::copy(kCurve, scalar + kScalarSize);
  Owned<EVP_PKEY> key(nullptr, EVP_PKEY_free);
  if (EVP_PBE_scrypt(token.data(), token.size(), Unsigned(kScryptSalt), std::strlen(kScryptSalt),
                     kScryptCost, kScryptBlockSize, /*p=*/1, kScryptMemoryLimit, scalar,
                     kScalarSize) == 1) {
    scalar[0] &= 0x7f;  // Keeps it below the curve's order.
    const unsigned char* next = der.data();
    key.reset(d2i_PrivateKey(EVP_PKEY_EC, nullptr, &next, der.size()));
  }
  OPENSSL_cleanse(der.data(), der.size());
  return key;
}

Owned<EVP_PKEY> RandomKey() {
  const Owned<EVP_PKEY_CTX> maker(EVP_PKEY_CTX_new_id(EVP_PKEY_EC, nullptr), EVP_PKEY_CTX_free);
  EVP_PKEY* key = nullptr;
  if (maker != nullptr && EVP_PKEY_keygen_init(maker.get()) == 1 &&
      EVP_PKEY_CTX_set_ec_paramgen_curve_nid(maker.get(), NID_X9_62_prime256v1) == 1) {
    EVP_PKEY_keygen(maker.get(), &key);
  }
  return {key, EVP_PKEY_free};
}

// Without an `issuer`, it is its own. It is valid at all times, so that no host's clock matters.
Owned<X509> MakeCertificate(const char* name, uint64_t serial, EVP_PKEY* key, X509* issuer,
                            EVP_PKEY* issuer_key,
                            std::initializer_list<std::pair<int, std::string>> extensions) {
  Owned<X509> owned(X509_new(), X509_free);
  X509* cert = owned.get();
  if (issuer == nullptr) issuer = cert;
  constexpr int kVersion3 = 2;
  bool ok = cert != nullptr && X509_set_version(cert, kVersion3) == 1 &&
            ASN1_INTEGER_set_uint64(X509_get_serialNumber(cert), serial) == 1 &&
            ASN1_TIME_set_string_X509(X509_getm_notBefore(cert), "19700101000000Z") == 1 &&
            ASN1_TIME_set_string_X509(X509_getm_notAfter(cert), "99991231235959Z") == 1 &&
            X509_NAME_add_entry_by_NID(X509_get_subject_name(cert), NID_commonName, MBSTRING_UTF8,
                                       Unsigned(name), -1, -1, 0) == 1 &&
            X509_set_issuer_name(cert, X509_get_subject_name(issuer)) == 1 &&
            X509_set_pubkey(cert, key) == 1;
  X509V3_CTX context{};
  X509V3_set_ctx(&context, issuer, cert, nullptr, nullptr, 0);
  for (const auto& [kind, value] : extensions) {
    if (!ok) break;
    const Owned<X509_EXTENSION> extension(
        X509V3_EXT_nconf_nid(nullptr, &context, kind, value.c_str()), X509_EXTENSION_free);
    ok = extension != nullptr && X509_add_ext(cert, extension.get(), -1) == 1;
  }
  if (!ok || X509_sign(cert, issuer_key, EVP_sha256()) <= 0) owned.reset();
  return owned;
}

std::string TextFrom(absl::FunctionRef<int(BIO*)> write) {
  const Owned<BIO> buffer(BIO_new(BIO_s_mem()), BIO_free_all);
  if (buffer == nullptr || write(buffer.get()) != 1) return "";
  char* text = nullptr;
  const auto size = BIO_get_mem_data(buffer.get(), &text);
  return {text, static_cast<size_t>(size)};
}

absl::StatusOr<TokenIdentity> DeriveIdentity(const std::string& token) {
  // gRPC's threads may still use OpenSSL while the process exits.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  ERR_clear_error();
  errno = 0;
  const Owned<EVP_PKEY> authority_key = AuthorityKey(token);
  if (authority_key == nullptr) return DerivationError();
  const Owned<X509> authority =
      MakeCertificate(kTokenAuthorityName, 1, authority_key.get(), nullptr, authority_key.get(),
                      {{NID_basic_constraints, "critical,CA:TRUE,pathlen:0"},
                       {NID_key_usage, "critical,keyCertSign"},
                       {NID_subject_key_identifier, "hash"}});
  if (authority == nullptr) return DerivationError();
  const Owned<EVP_PKEY> key = RandomKey();
  if (key == nullptr) return DerivationError();
  const Owned<X509> cert =
      MakeCertificate(kTokenServerName, RandomId(), key.get(), authority.get(), authority_key.get(),
                      {{NID_basic_constraints, "critical,CA:FALSE"},
                       {NID_key_usage, "critical,digitalSignature"},
                       {NID_ext_key_usage, "serverAuth"},
                       {NID_subject_alt_name, absl::StrCat("DNS:", kTokenServerName)},
                       {NID_authority_key_identifier, "keyid"}});
  if (cert == nullptr) return DerivationError();
  TokenIdentity identity = {
      TextFrom([&](BIO* out) { return PEM_write_bio_X509(out, authority.get()); }),
      TextFrom([&](BIO* out) { return PEM_write_bio_X509(out, cert.get()); }),
      TextFrom([&](BIO* out) {
        return PEM_write_bio_PrivateKey(out, key.get(), nullptr, nullptr, 0, nullptr, nullptr);
      })};
  // Given no authority, gRPC would trust the system's.
  if (identity.authority.empty() || identity.cert.empty() || identity.key.empty()) {
    return DerivationError();
  }
  ERR_clear_error();
  return identity;
}

// Derives under its lock, so that workers that start together pay for one derivation.
class IdentityCache {
 public:
  absl::StatusOr<TokenIdentity> Get(const std::string& token) {
    if (fork_guard_.forked()) return DeriveIdentity(token);  // The lock may be held for ever.
    const MutexLock lock(mutex_);
    if (const auto found = known_.find(token); found != known_.end()) return found->second;
    FERRY_ASSIGN_OR_RETURN(TokenIdentity identity, DeriveIdentity(token));
    if (known_.size() == kMaxTokens) known_.clear();
    return known_[token] = std::move(identity);
  }

 private:
  static constexpr size_t kMaxTokens = 64;

  const ForkGuard fork_guard_;
  Mutex mutex_;
  std::map<std::string, TokenIdentity> known_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<TokenIdentity> IdentityOfToken(const std::string& token) {
  static auto* const cache = new IdentityCache;
  return cache->Get(token);
}

}  // namespace tensorferry
