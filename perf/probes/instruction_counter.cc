// A QEMU plugin that counts the user-space instructions of a guest with one CPU. For each stretch
// between two marks it adds a line to the file `out=`: "ADDRESS:INSTRUCTIONS ...", for each run of
// straight code.

#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <list>

#include "perf/probes/marks.h"

// Debian does not package qemu-plugin.h.
extern "C" {
struct qemu_plugin_tb;
uint64_t qemu_plugin_tb_vaddr(const qemu_plugin_tb*);
size_t qemu_plugin_tb_n_insns(const qemu_plugin_tb*);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*)(uint64_t, qemu_plugin_tb*));
void qemu_plugin_register_vcpu_tb_exec_cb(qemu_plugin_tb*, void (*)(unsigned, void*), int flags,
                                          void* data);
}

namespace tensorferry {
namespace {

struct Code {
  uint64_t address;
  uint64_t instructions;
  uint64_t runs = 0;
};

std::list<Code> translated;
std::FILE* out;

void OnRun(unsigned /*cpu*/, void* code) { ++static_cast<Code*>(code)->runs; }

void OnStart(unsigned /*cpu*/, void* /*data*/) {
  for (Code& code : translated) code.runs = 0;
}

void OnStop(unsigned /*cpu*/, void* /*data*/) {
  for (const Code& code : translated) {
    if (code.runs == 0) continue;
    std::fprintf(out, "%" PRIu64 ":%" PRIu64 " ", code.address, code.runs * code.instructions);
  }
  std::fputc('\n', out);
  std::fflush(out);
}

void OnTranslation(uint64_t /*id*/, qemu_plugin_tb* block) {
  const uint64_t address = qemu_plugin_tb_vaddr(block);
  if (address >> 63 != 0) return;  // The kernel's.
  const auto action = address == kStartMark ? OnStart : address == kStopMark ? OnStop : OnRun;
  translated.push_back({address, qemu_plugin_tb_n_insns(block)});
  qemu_plugin_register_vcpu_tb_exec_cb(block, action, 0, &translated.back());
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int qemu_plugin_version = 1;

int qemu_plugin_install(uint64_t id, const void* /*info*/, int count, char** arguments) {
  if (count != 1 || std::strncmp(arguments[0], "out=", 4) != 0) return 1;
  out = std::fopen(arguments[0] + 4, "w");
  qemu_plugin_register_vcpu_tb_trans_cb(id, OnTranslation);
  return out != nullptr ? 0 : 1;
}
}
#pragma GCC visibility pop

}  // namespace tensorferry
