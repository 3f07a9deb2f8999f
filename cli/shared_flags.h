// Flags that several subcommands have.
#pragma once

#include <string>

#include "cli/flags.h"
#include "tensorferry/client.h"

namespace tensorferry {

inline void AddMasterAddress(Command& command, std::string& address) {
  command.Option("--master", "HOST:PORT", address, AsWritten(ParseAddress), "The master's address")
      ->required();
}

inline void AddCredentials(Command& command, Credentials& credentials) {
  command
      .Option("--token-file", "FILE", credentials.token_file, SomeText,
              "A file with the cluster's shared secret; or set TENSORFERRY_TOKEN")
      ->each([&credentials](const std::string& path) {
        // The flag overrides the variable, but of two variables neither does.
        if (path != Credentials::FromEnvironment().token_file) credentials.token.clear();
      });
  TlsOptions& tls = credentials.tls;
  command.Option("--tls-ca", "FILE", tls.ca, SomeText, "Who signs the cluster's certificates");
  command.Option("--tls-cert", "FILE", tls.cert, SomeText, "This end's certificate");
  command.Option("--tls-key", "FILE", tls.key, SomeText, "Its private key");
  command.Option("--tls-server-name", "NAME", tls.server_name, SomeText,
                 "The name in every server's certificate (the host that is dialled)");
  command.Switch("--tls-mutual", tls.mutual, "Take only callers with a certificate");
}

inline void AddClientOptions(Command& command, ClientOptions& client) {
  AddMasterAddress(command, client.master);
  AddCredentials(command, client.credentials);
  command.Option("--timeout", "SECONDS", client.timeout, ParseSeconds,
                 "How long to wait for the master (10)");
}

}  // namespace tensorferry
