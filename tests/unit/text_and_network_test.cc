#include "base/net/network.h"
#include "base/text.h"
#include "tests/support/matchers.h"

namespace tensorferry {
namespace {

TEST(Text, PrintableEscapesOnlyWhatCouldDoHarm) {
  EXPECT_EQ(Printable("naïve 模型"), "naïve 模型");
  EXPECT_EQ(Printable("a\n\x1b[2J\xff\xc2\x9b"), "a\\x0a\\x1b[2J\\xff\\xc2\\x9b");
  EXPECT_FALSE(IsUtf8("\xc0\x80"));
  EXPECT_FALSE(IsUtf8("\xed\xa0\x80"));
}

TEST(Text, ByteSizes) {
  for (const char* text : {"65536", "64K", "64k", "64KiB", " 64 kb ", "0.0625M"}) {
    EXPECT_EQ(Must(ParseByteSize(text)), 65536) << text;
  }
  for (const char* text : {"", "K", "-1", "1.5", "nan", "1e30", "8X"}) {
    EXPECT_THAT(ParseByteSize(text), Fails(kInvalidArgument, "not a size")) << text;
  }
  EXPECT_EQ(FormatByteSize(3 << 19), "1.5 MiB");
}

TEST(HostPort, OrdinarySpellings) {
  const std::vector<std::pair<const char*, const char*>> spellings = {
      {"node-1:80", "node-1:80"}, {"node-1", "node-1:7"},
      {":80", "127.0.0.1:80"},    {"80", "127.0.0.1:80"},
      {"[::1]:80", "[::1]:80"},   {"[::1]", "[::1]:7"},
      {"::1", "[::1]:7"},         {" tcp://127.0.0.2:80/\n", "127.0.0.2:80"}};
  for (const auto& [text, canonical] : spellings) {
    EXPECT_EQ(Must(HostPort::Parse(text, 7)).ToString(), canonical);
  }
  for (const char* text : {"", "a:", "a:b", "a:70000", "[::1", "a b:1"}) {
    EXPECT_THAT(HostPort::Parse(text, 7), Fails(kInvalidArgument, "not an address")) << text;
  }
}

TEST(RouteTo, AnyLoopbackAddressStaysOnLoopback) {
  const NetworkInterface route = Must(RouteTo("127.0.1.1"));
  EXPECT_EQ(route.name, "lo");
  EXPECT_EQ(route.address, "127.0.0.1");
}

}  // namespace
}  // namespace tensorferry
