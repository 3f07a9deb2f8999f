// The instruction sets that each kernel is compiled for. Include this before any Highway header.
#pragma once

// Each costs compile time, and Highway's others would add no speed to loops that wait for memory.
// None of these has scalable vectors, so the kernels may keep vectors in arrays.
// All kernels need the same list, since they share Highway's inline function that indexes it.
// With AVX3_DL, Highway 1.0.3 gives wrong float8 values.
#define HWY_DISABLED_TARGETS \
  (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE4 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
