// Flags that several subcommands have.
#pragma once

#include <string>

#include "base/port_range.h"
#include "cli/flags.h"
#include "tensorferry/client.h"
#include "tensorferry/worker.h"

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

inline void AddInsecure(Command& command, bool& insecure) {
  command.Switch("--insecure", insecure,
                 "Allow listening beyond loopback with neither a token nor mutual TLS");
}

inline void AddRdmaOptions(Command& command, RdmaOptions& rdma) {
  command.Option("--rdma-devices", "LIST", rdma.devices, ParseTexts,
                 "The RDMA ports to use, such as mlx5_0,mlx5_1:1 (the fastest and nearest)");
  command.Option("--rdma-rails", "N", rdma.rails, NumberIn(1, 4), "How many to choose (2)");
  command.Option("--rdma-gid-index", "N", rdma.gid_index, NumberIn(0, 255), "The GID index");
  command.Option("--rdma-service-level", "N", rdma.service_level, NumberIn(0, 15),
                 "The service level");
  command.Option("--rdma-traffic-class", "N", rdma.traffic_class, NumberIn(0, 255),
                 "The traffic class");
}

inline void AddNetworkOptions(Command& command, WorkerOptions& worker) {
  command.Option("--transport", "NAME", worker.transport, ParseTransport,
                 "auto, rdma, shm or tcp (auto)");
  command.Option("--timeout", "SECONDS", worker.timeout, ParseSeconds,
                 "The longest that any one wait may take (600)");
  // Not --listen: its variable, set for a master, would claim the master's port.
  command.Option("--bind", "HOST:PORT", worker.listen, AsWritten(ParseAddress),
                 "Where to listen (a free port, on the route to the master)");
  command.Option("--advertise", "HOST:PORT", worker.advertise, AnyText,
                 "What peers dial; %port% is the bound port");
  command.Option("--data-interface", "NAME", worker.data_interface, AnyText,
                 "The interface for TCP (the one that routes to the master)");
  command.Option("--ports", "FIRST-LAST", worker.ports, AsWritten(PortRange::Parse),
                 "The ports that it may take, such as 7500-7599 (any)");
  AddRdmaOptions(command, worker.rdma);
  AddCredentials(command, worker.credentials);
  AddInsecure(command, worker.insecure);
}

inline void AddWorkerOptions(Command& command, WorkerOptions& worker) {
  AddMasterAddress(command, worker.master);
  command
      .Option("--name", "JOB/TASK", worker.name, AsWritten(WorkerName::Parse),
              "This worker's name, such as trainer/0")
      ->required();
  command.Option("--metrics", "HOST[:PORT]", worker.metrics, AsWritten(ParseAddress),
                 "Serve Prometheus's metrics there (a free port)");
  AddNetworkOptions(command, worker);
}

}  // namespace tensorferry
