// Pairing the ports of made-up hosts.

#include "dataplane/hardware/rail_plan.h"

#include <random>
#include <set>

#include "tests/support/made_up_host.h"
#include "tests/support/matchers.h"
#include "tests/support/scoped_variable.h"

namespace tensorferry {
namespace {

using testing::ElementsAre;
using testing::UnorderedElementsAre;

std::string Mlx(int number) { return absl::StrCat("mlx5_", number); }

// "mlx5_3:1" is 3.
int NumberOfCard(const PortOffer& offer, size_t port) {
  return std::stoi(offer.ports.at(port).name.substr(5));
}

std::vector<int> PreferredCards(const PortOffer& offer, uint32_t place = 0) {
  std::vector<int> cards;
  for (size_t port : PreferredPorts(offer, place)) cards.push_back(NumberOfCard(offer, port));
  return cards;
}

// Rails are shown as "3-5", by the numbers of their cards.
struct PlannedLink {
  PlannedLink(PortOffer dialler, PortOffer answerer, bool spares = false)
      : a(std::move(dialler)), b(std::move(answerer)), rails(Must(PlanRails(a, b, spares))) {}

  std::string Show(Rail rail) const {
    return absl::StrCat(NumberOfCard(a, rail.dialler), "-", NumberOfCard(b, rail.answerer));
  }
  std::vector<std::string> All() const {
    std::vector<std::string> shown(rails.size());
    std::ranges::transform(rails, shown.begin(), [&](Rail rail) { return Show(rail); });
    return shown;
  }
  std::vector<std::string> Between(uint32_t from = 0, uint32_t to = 0) const {
    std::vector<std::string> shown;
    for (size_t index : RailsBetween(a, from, b, to, rails)) shown.push_back(Show(rails.at(index)));
    return shown;
  }

  PortOffer a;
  PortOffer b;
  std::vector<Rail> rails;
};

// Cards 0 to 7 each share a switch with a GPU. Card 10 is for storage, on a fabric of its own.
class EightCardServer : public testing::Test {
 protected:
  EightCardServer() {
    for (int i = 0; i < 8; ++i) {
      host_.AddInfiniBand({.name = Mlx(i), .pci_switch = i});
      gpus_.push_back(host_.AddGpu(i));
    }
    host_.AddInfiniBand({.name = Mlx(10), .gigabits = 100}, /*subnet_manager=*/9);
  }

  PortOffer Offer(const PortWishes& wishes) const { return Must(host_.Offer(wishes)); }
  void Unplug(int card) { host_.Write(MadeUpHost::PortOf(Mlx(card)) + "state", "1: DOWN"); }

  MadeUpHost host_;
  std::vector<std::string> gpus_;
};

TEST_F(EightCardServer, EachGpuTakesItsOwnCardAtBothEnds) {
  const PlannedLink link(Offer({.numa_node = 0, .gpus = gpus_}),
                         Offer({.numa_node = 1, .gpus = gpus_, .local_rank = 1}));
  for (int from = 0; from < 8; ++from) {
    for (int to = 0; to < 8; ++to)
      EXPECT_THAT(link.Between(from + 1, to + 1), ElementsAre(absl::StrCat(from, "-", to)));
  }
  EXPECT_THAT(link.Between(), ElementsAre("0-6", "1-7"));
  EXPECT_THAT(RailsBetween(link.a, 0, link.b, 0, link.rails), ElementsAre(0, 1));
  EXPECT_EQ(link.rails.size(), 64);
}

TEST_F(EightCardServer, WorkerWithOneGpuOpensOneCardWhereverItsThreadRuns) {
  const PortOffer a = Offer({.numa_node = 0, .gpus = {gpus_[6]}});
  const PortOffer b = Offer({.numa_node = 1, .gpus = {gpus_[1]}});
  EXPECT_THAT(PlannedLink(a, b).All(), ElementsAre("6-1"));
  PlannedLink spared(a, b, /*spares=*/true);
  spared.rails.erase(spared.rails.begin());
  EXPECT_THAT(spared.Between(1, 1), ElementsAre("4-0", "5-2"));
}

TEST_F(EightCardServer, GpuBesideADeadCardTakesOthersOnItsNodeAndNotTheSlowOne) {
  Unplug(0);
  EXPECT_THAT(PreferredCards(Offer({.gpus = {gpus_[0]}}), 1), ElementsAre(1, 2));
}

TEST_F(EightCardServer, WorkersShareTheCardsEvenlyHoweverTheyAreSpreadOverTheNodes) {
  for (const bool cyclic : {false, true}) {
    for (const int rails : {1, 2}) {
      std::vector<int> users(8);
      for (int rank = 0; rank < 8; ++rank) {
        const int node = cyclic ? rank % 2 : rank / 4;
        for (int card :
             PreferredCards(Offer({.rails = rails, .numa_node = node, .local_rank = rank}))) {
          EXPECT_EQ(card / 4, node);
          ++users.at(card);
        }
      }
      EXPECT_THAT(users, testing::Each(rails)) << (cyclic ? "cyclic" : "in blocks");
    }
  }
}

TEST_F(EightCardServer, NamedPortsAllServeAndWhatIsWrongIsSaid) {
  Unplug(7);
  const PortOffer named =
      Offer({.named = {"mlx5_5", "mlx5_0:1", "mlx5_7", "mlx5_2", "mlx5_5:1"}, .gpus = gpus_});
  EXPECT_THAT(PlannedLink(named, named).All(), ElementsAre("5-5", "0-0", "2-2"));
  EXPECT_EQ(PlannedLink(named, Offer({.gpus = gpus_})).Between(1, 1).size(), 3);
  EXPECT_THAT(PreferredCards(Offer({.named = {"mlx5_10"}})), ElementsAre(10));
  EXPECT_THAT(host_.Offer({.named = {"mlx5_7"}}),
              Fails(kUnavailable, "no RDMA port is active (mlx5_7:1 is DOWN)"));
  EXPECT_THAT(host_.Offer({.named = {"mlx5_9"}}),
              Fails(kInvalidArgument, "\"mlx5_9\"", "mlx5_10:1 is ACTIVE"));
  EXPECT_THAT(MadeUpHost().Offer(), Fails(kNotFound, "no RDMA device"));
}

TEST_F(EightCardServer, StorageFabricServesOnlyAPeerThatSharesNothingFaster) {
  MadeUpHost other;
  other.AddInfiniBand({Mlx(0)}, /*subnet_manager=*/5);
  other.AddRoce({Mlx(1)}, 0);
  EXPECT_THAT(PlanRails(Offer({}), Must(other.Offer()), /*spares=*/true),
              Fails(kFailedPrecondition, "share no RDMA fabric", "sm 0x1", "sm 0x5",
                    "mlx5_1:1 on RoCE 10.0.0.0/24"));
  other.AddInfiniBand({Mlx(2)}, /*subnet_manager=*/9);
  EXPECT_THAT(PlannedLink(Offer({}), Must(other.Offer()), /*spares=*/true).All(),
              ElementsAre("10-2"));
}

TEST_F(EightCardServer, SparesReachAPeerWithOnePortAndPlanesThatLookAlike) {
  MadeUpHost pod;
  pod.AddInfiniBand({Mlx(20)});
  EXPECT_THAT(PlannedLink(Offer({.numa_node = 1}), Must(pod.Offer()), /*spares=*/true).All(),
              ElementsAre("4-20", "5-20"));
  EXPECT_THAT(PlannedLink(Offer({.gpus = {gpus_[1]}}), Offer({.gpus = {gpus_[6]}}), true).All(),
              testing::IsSupersetOf({"1-6", "1-1", "6-6"}));
}

TEST(RailPlan, GpusThatAreEquallyNearToTheSameCardsTakeTurns) {
  MadeUpHost host;
  for (int i = 0; i < 4; ++i) host.AddInfiniBand({Mlx(i)});
  const PortOffer offer = Must(host.Offer({.gpus = {host.AddGpu(1), host.AddGpu(2)}}));
  EXPECT_THAT(PreferredCards(offer, 1), ElementsAre(0, 1));
  EXPECT_THAT(PreferredCards(offer, 2), ElementsAre(2, 3));
}

TEST(RailPlan, SeparatePlanesAreAllUsedAndNeverCrossed) {
  MadeUpHost a;
  MadeUpHost b;
  for (int plane : {0, 1}) {
    a.AddRoce({Mlx(plane)}, plane);
    b.AddRoce({Mlx(1 - plane)}, plane);
  }
  PlannedLink link(Must(a.Offer()), Must(b.Offer()), /*spares=*/true);
  EXPECT_THAT(link.All(), UnorderedElementsAre("0-1", "1-0"));
  EXPECT_EQ(link.Between().size(), 2);
  link.rails.pop_back();
  EXPECT_EQ(link.Between(), link.All());
}

// Each port has a subnet of its own.
class RoutedRoce : public testing::Test {
 protected:
  RoutedRoce() {
    for (int i = 0; i < 4; ++i) {
      a_.AddRoce({Mlx(i)}, i, /*subnet=*/1);
      b_.AddRoce({Mlx(i + 8)}, i, /*subnet=*/2);
    }
  }

  MadeUpHost a_;
  MadeUpHost b_;
};

TEST_F(RoutedRoce, PortsPairByPositionWhateverEachEndPrefers) {
  const PlannedLink link(Must(a_.Offer({.rails = 4})),
                         Must(b_.Offer({.rails = 4, .local_rank = 1})));
  EXPECT_THAT(link.All(), UnorderedElementsAre("0-8", "1-9", "2-10", "3-11"));
}

TEST_F(RoutedRoce, NamesTellThePositionsWhenAPortIsDown) {
  MadeUpHost c;
  for (int i = 1; i < 4; ++i) c.AddRoce({Mlx(i)}, i, /*subnet=*/3);
  EXPECT_THAT(PlannedLink(Must(a_.Offer()), Must(c.Offer())).All(), ElementsAre("1-1", "2-2"));
}

TEST_F(RoutedRoce, SlowSharedSubnetIsKeptForWhenThereIsNoRoute) {
  for (MadeUpHost* host : {&a_, &b_}) host->AddRoce({.name = Mlx(20), .gigabits = 100}, 99);
  PlannedLink link(Must(a_.Offer()), Must(b_.Offer()));
  EXPECT_THAT(link.All(), ElementsAre("0-8", "1-9", "20-20"));
  EXPECT_THAT(link.Between(), ElementsAre("0-8", "1-9"));
  link.rails = {link.rails.back()};
  EXPECT_THAT(link.Between(), ElementsAre("20-20"));
}

TEST_F(RoutedRoce, NothingIsGuessedBesideASharedSubnetThatIsAsFast) {
  for (MadeUpHost* host : {&a_, &b_}) host->AddRoce({Mlx(20)}, 99);
  EXPECT_THAT(PlannedLink(Must(a_.Offer()), Must(b_.Offer()), /*spares=*/true).All(),
              ElementsAre("20-20"));
}

TEST_F(RoutedRoce, PortWithoutAnAddressMeetsOnlyItsLike) {
  MadeUpHost bare;
  bare.AddRoce({Mlx(0)}, 0);
  for (int index : {2, 3}) bare.SetGid(Mlx(0), index, MadeUpHost::kBlankGid);
  EXPECT_THAT(PlanRails(Must(a_.Offer()), Must(bare.Offer()), true), Fails(kFailedPrecondition));
  EXPECT_THAT(PlannedLink(Must(bare.Offer()), Must(bare.Offer())).All(), ElementsAre("0-0"));
}

TEST(RailPlan, OddOffersGiveSoundRailsOrAnError) {
  std::mt19937 random(1);
  const auto one_of = [&]<typename T>(std::initializer_list<T> choices) {
    return choices.begin()[random() % choices.size()];
  };
  const auto make_offer = [&] {
    PortOffer offer{{}, one_of({0U, 1U, 3U}), one_of({0U, 1U, 2U, ~0U}), random() % 4 == 0};
    offer.ports.resize(random() % 6);
    for (PortOffer::Port& port : offer.ports) {
      port = {one_of({"", "a", "b"}), one_of({"", "x", "y:", kLinkLocalFabric}), random() % 2 == 0,
              one_of({0U, 100U, ~0U})};
      for (uint32_t i = 0; i < offer.places; ++i) port.distances.push_back(one_of({0, 3, 255}));
    }
    return offer;
  };
  int planned = 0;
  for (int round = 0; round < 3000; ++round) {
    const PortOffer a = make_offer();
    const PortOffer b = make_offer();
    const absl::StatusOr<std::vector<Rail>> rails = PlanRails(a, b, round % 2 == 0);
    if (!rails.ok()) continue;
    ++planned;
    const std::vector<size_t> taken = RailsBetween(a, random() % 4, b, random() % 4, *rails);
    ASSERT_FALSE(taken.empty());
    std::set<int> diallers;
    std::set<int> answerers;
    std::set<std::pair<bool, uint32_t>> kinds;
    for (size_t index : taken) {
      const Rail rail = rails->at(index);
      const PortOffer::Port& from = a.ports.at(rail.dialler);
      const PortOffer::Port& to = b.ports.at(rail.answerer);
      ASSERT_TRUE(diallers.insert(rail.dialler).second && answerers.insert(rail.answerer).second);
      ASSERT_EQ(from.ethernet, to.ethernet);
      ASSERT_TRUE(from.ethernet || from.fabric == to.fabric);
      kinds.emplace(from.ethernet, std::min(from.gigabits, to.gigabits));
    }
    ASSERT_EQ(kinds.size(), 1);
  }
  EXPECT_GT(planned, 1000);
}

TEST(RailPlan, LocalRankIsTheLaunchersOrDiffersAmongWorkers) {
  EXPECT_NE(LocalRankForPorts(), LocalRankForPorts());
  const ScopedVariable rank("RANK", "13");
  const ScopedVariable local_rank("LOCAL_RANK", "5");
  EXPECT_EQ(LocalRankForPorts(), 5);
}

}  // namespace
}  // namespace tensorferry
