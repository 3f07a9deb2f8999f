#include "tests/fabric/program/survey.h"

#include <iostream>

#include "absl/strings/str_format.h"

#include "tests/fabric/program/commands.h"

namespace tensorferry::fabric {

void DescribeHosts() {
  const TwoHosts hosts = SurveyHosts();
  const Program doctor{"tensorferry", {"doctor", "--timeout=60"}};
  const std::array doctors = {StartOnHost(0, doctor), StartOnHost(1, doctor)};
  for (const int i : {0, 1}) {
    std::cout << "\n### " << hosts[i].name << "\n\n- Cores for this run: " << hosts[i].cores
              << "\n";
    for (const CardFacts& card : hosts[i].cards) {
      if (card.pcie.gigabits == 0) continue;
      std::cout << absl::StreamFormat("- %s: PCIe of %.0f Gbit/s, of a possible %.0f\n", card.name,
                                      card.pcie.gigabits, card.pcie.capable_gigabits);
    }
    const TestProcess::Ending ending = doctors[i]->Finish(absl::Seconds(90));
    if (ending.status != 0) std::cout << "- **`doctor` " << ending.Describe() << "**\n";
    std::cout << "\n```text\n" << ending.output << "```\n";
  }
}

void PrintPlan() {
  const TwoHosts hosts = SurveyHosts();
  const std::vector<CardPair> pairs = PairCards(hosts);
  std::cout << "hosts " << hosts[0].name << " and " << hosts[1].name << "\n";
  for (const CardPair& pair : pairs) std::cout << "card " << pair[0].name << "\n";
  if (!hosts[0].gpus.empty() && !hosts[1].gpus.empty()) std::cout << "gpus on both\n";

  if (hosts[0].boot_id == hosts[1].boot_id)
    std::cout << "note **Both hosts are one machine**, so no byte crossed a cable.\n";
  for (const int i : {0, 1}) {
    const HostFacts& host = hosts[i];
    const std::string note = "note On " + host.name + ", ";
    if (host.cards.empty()) std::cout << note << "**no RDMA port is usable**.\n";
    if (std::ranges::any_of(host.cards, &CardFacts::emulated))
      std::cout << note
                << "**RDMA is emulated** in software. Its speed says nothing of a card's.\n";
    if (host.simulated_gpus) std::cout << note << "**the GPUs are simulated**.\n";
    if (host.gpus.empty()) std::cout << note << "there is no GPU.\n";
    for (const CardFacts& card : host.cards) {
      if (std::ranges::none_of(pairs, [&](const CardPair& p) { return p[i].name == card.name; }))
        std::cout << note << card.name << " has no counterpart, and was not measured.\n";
    }
  }
}

}  // namespace tensorferry::fabric
