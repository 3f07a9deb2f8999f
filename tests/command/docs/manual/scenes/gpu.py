import os

from manual import stage

BEFORE = """
    Session session = cluster.Join("trainer/0");
    Session rollout = cluster.Join("rollout/0");
    const int64_t rows = 2, columns = 3;
    const float values[] = {0, 1, 2, 3, 4, 5};
    const Future<void> up = rollout.Send("up", TensorView(values, {6}), {.to = "trainer/0/cuda:0"});
    const Tensor on_gpu = Must(session.Recv("up", {.source = "rollout/0"}).Wait()).tensor;
    float* device_pointer = on_gpu.data<float>();
    void* stream = nullptr;
"""
AFTER = """
    EXPECT(Must(rollout.Recv("x", {.source = "trainer/0"}).Wait()).tensor.data<float>()[5] == 5);
    Must(sent.Wait());
    Must(rollout.Send("y", TensorView(values, {6}), {.to = "trainer/0"}).Wait());
    EXPECT((Must(received.Wait()).tensor.view().device == DeviceId{DeviceType::kGpu, 1}));
"""
program = stage.cpp("device_pointer", BEFORE, AFTER)
driver = stage.PREFIX / "simulated-gpu"
if not (driver / "libcuda.so.1").exists():
    stage.skip("its block compiles, but running it needs a build with the simulated CUDA driver")
libraries = f"{driver}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")
stage.command(program, LD_LIBRARY_PATH=libraries).finish()
