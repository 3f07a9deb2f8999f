// Options as the Python files pass them: a dict, in which None leaves the default.
#pragma once

#include "python/native/calls.h"
#include "tensorferry/options.h"

namespace tensorferry::python {

using OptionDict = DictOf<nb::any>;

// Sets `target` from the option `name`, if Python gave it.
template <typename T>
void Read(const nb::dict& options, const char* name, T& target) {
  if (!options.contains(name) || options[name].is_none()) return;
  if (nb::try_cast(options[name], target)) return;
  throw nb::type_error(nb::str("{} cannot be {!r}").format(name, options[name]).c_str());
}

inline void Read(const nb::dict& options, const char* name, absl::Duration& target) {
  Seconds seconds;
  Read(options, name, seconds);
  target = Timeout(seconds).value_or(target);
}

// The token and TLS each come from the environment unless they are given.
inline Credentials ReadCredentials(const nb::dict& given) {
  Credentials credentials = Credentials::FromEnvironment();
  if (given.contains("token")) credentials.token_file.clear();
  Read(given, "token", credentials.token);
  Read(given, "tls_ca", credentials.tls.ca);
  Read(given, "tls_cert", credentials.tls.cert);
  Read(given, "tls_key", credentials.tls.key);
  Read(given, "tls_server_name", credentials.tls.server_name);
  Read(given, "tls_mutual", credentials.tls.mutual);
  return credentials;
}

inline SessionOptions ReadSessionOptions(const nb::dict& given) {
  SessionOptions options;
  Seconds lease;
  Read(given, "filters", options.filters);
  Read(given, "isolated", options.isolated);
  Read(given, "fail_fast", options.fail_fast);
  Read(given, "lease", lease);
  Read(given, "cluster", options.cluster);
  options.lease = Timeout(lease);
  return options;
}

}  // namespace tensorferry::python
