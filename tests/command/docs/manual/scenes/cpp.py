from manual import stage

BEFORE = """
    Session trainer = cluster.Join("trainer/0");
    Session session = cluster.Join("rollout/0");
    const float values[] = {0, 1, 2, 3, 4, 5};
    const TensorView x(values, {2, 3});
    const Future<void> sent[] = {
        trainer.Send("x", x, {.to = "rollout/0"}),
        trainer.Send("batch", TensorGroup{{"x", x}}, {.to = "rollout/0", .meta = "first"}),
        trainer.End("batch", {.to = "rollout/0"})};
    float out[6] = {};
    std::string trained;
    const auto Train = [&](const auto& group, const std::string& meta) {
      trained += group[0].first + " " + meta;
    };
"""
AFTER = """
    Must(status);
    EXPECT(out[1] == 3 && out[2] == 1);
    EXPECT(trained == "x first");
"""
stage.command(stage.cpp("IsEndOfStream", BEFORE, AFTER)).finish()
