// Helpers that declare flags, and the flags that several subcommands share.
#pragma once

#include <string>

#include <CLI/CLI.hpp>

#include "base/config/setting_parsers.h"
#include "base/config/settings.h"
#include "tensorferry/client.h"
#include "tensorferry/worker.h"

namespace tensorferry {

// Builds one subcommand. Every flag that is not hidden can also be given as a TENSORFERRY_*
// variable, which is named after the flag unless `envname` has named it.
class Command {
 public:
  explicit Command(CLI::App* app) : app_(app) {
    // Names the variables only once this subcommand is chosen. CLI11 would otherwise read those of
    // the other subcommands too, and they would override this one's flags.
    app->preparse_callback([app](size_t /*arguments*/) {
      for (CLI::Option* option : app->get_options()) {
        if (!option->nonpositional() || option == app->get_help_ptr() ||
            option->get_group().empty() || !option->get_envname().empty())
          continue;
        option->envname(VariableOf(option->get_lnames().front()));
      }
    });
  }

  template <typename T, typename Parse>
  CLI::Option* Option(const std::string& flag, const char* value_name, T& target, Parse parse,
                      const std::string& help) {
    const auto store = [flag, &target, parse](const std::string& text) {
      auto value = parse(text);
      if (!value.ok()) throw CLI::ValidationError(flag, std::string(value.status().message()));
      target = *std::move(value);
    };
    return app_->add_option_function<std::string>(flag, store, help)->type_name(value_name);
  }

  void Switch(const std::string& flag, bool& target, const std::string& help) {
    app_->add_flag(flag, target, help);
  }

  // Adds the table's flags for `options`, up to `scope`. CLI11 reads their variables, so `options`
  // should begin as BuiltIn.
  template <typename Options>
  void Settings(Options& options, FlagScope scope = FlagScope::kServer) {
    for (const Setting<Options>& setting : SettingsOf<Options>()) {
      if (setting.scope > scope) continue;
      const auto store = [&setting, &options](const std::string& text) {
        const absl::Status status = setting.set(text, options);
        if (!status.ok()) throw CLI::ValidationError(setting.flag, std::string(status.message()));
      };
      CLI::Option* option =
          app_->add_option_function<std::string>(setting.flag, store, setting.help);
      if (setting.value_name != nullptr) {
        option->type_name(setting.value_name);
      } else {
        option->expected(0)->take_last();
      }
    }
  }

  CLI::App* operator->() const { return app_; }

 private:
  CLI::App* app_;
};

inline void AddToken(Command& command, Credentials& credentials) {
  command
      .Option("--token-file", "FILE", credentials.token_file, SomeText,
              "A file with the cluster's shared secret; or set TENSORFERRY_TOKEN")
      ->each([&credentials](const std::string& path) {
        // The flag overrides the variable, but of two variables neither does.
        if (path != Credentials::FromEnvironment().token_file) credentials.token.clear();
      });
}

inline void AddCredentials(Command& command, Credentials& credentials) {
  AddToken(command, credentials);
  TlsOptions& tls = credentials.tls;
  command.Option("--tls-ca", "FILE", tls.ca, SomeText, "Who signs the cluster's certificates");
  command.Option("--tls-cert", "FILE", tls.cert, SomeText, "This end's certificate");
  command.Option("--tls-key", "FILE", tls.key, SomeText, "Its private key");
  command.Option("--tls-server-name", "NAME", tls.server_name, SomeText,
                 "The name in every server's certificate (the host that is dialled)");
  command.Switch("--tls-mutual", tls.mutual, "Take only callers with a certificate");
}

// A person at a terminal wants a shorter timeout than a program does.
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
