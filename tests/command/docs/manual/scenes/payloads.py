import torch
from manual import stage

stage.master()
trainer, spare, actor = stage.sessions("trainer/0", "spare/0", "rollout/0")
model, copy = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
optimizer, resumed = torch.optim.AdamW(model.parameters()), torch.optim.AdamW(copy.parameters())
model(torch.ones(2)).sum().backward()
optimizer.step()

sending = stage.meanwhile(
    lambda: stage.python("session.send", session=trainer, model=model, optimizer=optimizer)
)
state = stage.python("load_state_dict", session=spare, model=copy, optimizer=resumed).state
sending.result()
assert state["step"] == 7
assert torch.equal(copy.weight, model.weight)
assert torch.equal(resumed.state[copy.bias]["exp_avg"], optimizer.state[model.bias]["exp_avg"])

sent = actor.isend("rollout", {"tokens": torch.arange(4), "reward": 0.5}, to="trainer/0")
rollout = stage.python("class Rollout", session=trainer, torch=torch, __name__=__name__).rollout
sent.wait()
assert (rollout.tokens.tolist(), rollout.reward) == ([0, 1, 2, 3], 0.5)
