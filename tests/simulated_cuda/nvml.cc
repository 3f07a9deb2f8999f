// libnvidia-ml, without which UCX does not load its CUDA modules.

extern "C" __attribute__((visibility("default"))) const char* nvmlErrorString(int /*error*/) {
  return "simulated";
}
