#include "base/config/settings.h"

#include "tensorferry/client.h"
#include "tensorferry/master.h"
#include "tensorferry/worker.h"
#include "tests/support/matchers.h"
#include "tests/support/scoped_variable.h"

namespace tensorferry {
namespace {

// Fails for a row of the table whose member's default does not read the variable.
template <typename Options>
void ExpectEveryVariableToReachItsMember() {
  for (const Setting<Options>& setting : SettingsOf<Options>()) {
    Options by_flag = BuiltIn<Options>();
    const std::array texts = {"3", "1", "a/1", "tcp", "7-9", "wait-for-coordinator"};
    const auto* text = std::ranges::find_if(
        texts, [&](const char* each) { return setting.set(each, by_flag).ok(); });
    ASSERT_NE(text, texts.end()) << setting.flag;
    const std::string name = VariableOf(setting.flag);
    const ScopedVariable variable(name.c_str(), *text);
    EXPECT_TRUE(setting.is_same_in(Options(), by_flag)) << setting.flag;
    EXPECT_FALSE(setting.is_same_in(Options(), BuiltIn<Options>())) << setting.flag;
  }
}

TEST(Settings, EveryVariableReachesItsMember) {
  ExpectEveryVariableToReachItsMember<WorkerOptions>();
  ExpectEveryVariableToReachItsMember<MasterOptions>();
  ExpectEveryVariableToReachItsMember<ClientOptions>();
}

TEST(Settings, AMemberThatIsGivenBeatsItsVariable) {
  const ScopedVariable transport("TENSORFERRY_TRANSPORT", "tcp");
  const ScopedVariable insecure("TENSORFERRY_INSECURE", "on");
  const WorkerOptions options{.transport = Transport::kAuto};
  EXPECT_EQ(options.transport, Transport::kAuto);
  EXPECT_TRUE(options.insecure);
}

TEST(Settings, AMalformedVariableIsNamedAndTurnsNoGuardOff) {
  const ScopedVariable insecure("TENSORFERRY_INSECURE", "ture");
  EXPECT_FALSE(MasterOptions().insecure);
  EXPECT_THAT(CheckVariables(MasterOptions()),
              Fails(kInvalidArgument, "TENSORFERRY_INSECURE", "ture"));
}

}  // namespace
}  // namespace tensorferry
