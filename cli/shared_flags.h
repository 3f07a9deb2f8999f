// Flags that several subcommands have.
#pragma once

#include <string>

#include "cli/flags.h"
#include "tensorferry/client.h"
#include "tensorferry/worker.h"

namespace tensorferry {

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

// People wait less long for a command than programs do for a call.
inline ClientOptions CommandClientOptions() {
  ClientOptions client = BuiltIn<ClientOptions>();
  client.timeout = absl::Seconds(10);
  return client;
}

inline void AddClientOptions(Command& command, ClientOptions& client) {
  command.Settings(client);
  command->get_option("--master")->required();
  AddCredentials(command, client.credentials);
}

inline void AddWorkerOptions(Command& command, WorkerOptions& worker,
                             FlagScope scope = FlagScope::kNamedWorker) {
  command.Settings(worker, scope);
  if (scope >= FlagScope::kNamedWorker) {
    for (const char* flag : {"--master", "--name"}) command->get_option(flag)->required();
  }
  AddCredentials(command, worker.credentials);
}

}  // namespace tensorferry
