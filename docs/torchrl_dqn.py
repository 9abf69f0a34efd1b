"""DQN from TorchRL's own parts, with a replay buffer."""

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.modules import MLP, EGreedyModule, QValueModule
from torchrl.objectives import DQNLoss, SoftUpdate

import torchgrid

ENV_ID, ROWS, FRAMES = "MiniGrid-Empty-Random-5x5-v0", 128, 80_000

torch.manual_seed(0)
env = torchgrid.make(ENV_ID, ROWS, seed=0)
spec = env.action_spec_unbatched  # of one row, since a replay buffer's batch has another size

policy = TensorDictSequential(
    TensorDictModule(lambda seen: seen.flatten(-3) / 5 - 0.4, ["observation"], ["features"]),
    TensorDictModule(
        MLP(147, spec.n, num_cells=[64], activation_class=torch.nn.ReLU),
        ["features"],
        ["action_value"],
    ),
    QValueModule(spec=spec),
)
exploring = EGreedyModule(spec, eps_end=0.1, annealing_num_steps=FRAMES // 2)
loss = DQNLoss(policy, action_space=spec, double_dqn=True)
loss.make_value_estimator(gamma=0.9)
target, optimizer = SoftUpdate(loss, tau=0.05), torch.optim.Adam(loss.parameters(), 2e-3)
buffer = ReplayBuffer(storage=LazyTensorStorage(FRAMES), batch_size=256)

collector = Collector(
    env, TensorDictSequential(policy, exploring), frames_per_batch=5 * ROWS, total_frames=FRAMES
)
for batch in collector:
    buffer.extend(batch.reshape(-1).select("observation", "action", "next"))
    exploring.step(batch.numel())
    for _ in range(8):
        optimizer.zero_grad()
        loss(buffer.sample())["loss"].backward()
        optimizer.step()
        target.step()

report = torchgrid.Evaluator(ENV_ID).run(policy)
print(f"success {report.success_rate:.0%}, mean return {report.mean_return:.2f}")
