"""Reading the scores of a multi-agent run from its last row of metrics, without importing torch."""

from torchgrid.trainers.run_files import MetricsRow


def read_agent_returns(metrics: MetricsRow, prefix: str = "eval") -> list[float]:
    """Return each agent's mean return in an evaluation. A single-agent run has none."""
    returns: list[float] = []
    while (name := f"{prefix}/mean_agent_{len(returns)}_return") in metrics:
        returns.append(metrics[name])
    return returns
