"""`python -m benchmarks [SUITE ...] [--write]`: measure, print, and optionally update the docs."""

import argparse
from collections.abc import Callable

import torch

from benchmarks import (
    atlas,
    babyai,
    baselines,
    batching,
    catalogue,
    compiler_parts,
    cores,
    drop_in,
    evaluation,
    evolution,
    experiments,
    exploration,
    faults,
    gpu,
    interfaces,
    kernels,
    language,
    learning,
    mazes,
    multi_agent,
    multi_agent_learning,
    multi_agent_pictures,
    no_compiler,
    own_networks,
    own_objects,
    q_learning,
    readme,
    reference,
    replay,
    speed,
    tooling,
    training,
    tutorial,
    verdicts,
    viewing,
    waiting,
    xland,
)
from benchmarks.harness import publish
from torchgrid.cli.bench import hardware

PAGES: dict[str, tuple[Callable[[], str], ...]] = {
    "performance.md": (
        training.against_jax,
        training.other_paths,
        cores.cores,
        waiting.whole_run,
        waiting.whole_tests,
        speed.headline,
        interfaces.one_environment,
        interfaces.observations,
        interfaces.interfaces,
        speed.families,
        speed.gridworlds,
        batching.scaling,
        batching.non_batch,
        batching.costs,
        evolution.es_scaling,
        learning.against_sb3,
        tooling.rendering,
        tooling.levels,
    ),
    "tutorial.md": (tutorial.tutorial,),
    "networks.md": (own_networks.own_networks,),
    "babyai.md": (
        babyai.babyai_speed,
        babyai.explorer,
        babyai.expert,
        babyai.expert_speed,
        mazes.general_boss,
    ),
    "mazes.md": (mazes.maze_results, mazes.boss_kinds, mazes.maze_ablation),
    "objects.md": (own_objects.object_pictures, own_objects.own_objects),
    "xland.md": (xland.xland_speed, xland.xland_rl2),
    "multi-agent.md": (
        multi_agent_learning.multi_agent_learning,
        multi_agent.multi_agent_speed,
        multi_agent.against_jax_ippo,
        multi_agent.multi_agent_memory,
    ),
    "language-models.md": (language.describing, language.flan_t5),
    "platforms.md": (no_compiler.no_compiler,),
    "architecture.md": (compiler_parts.compiler_parts,),
    "wfc.md": (babyai.wfc_speed,),
    "gpu.md": (gpu.gpu, kernels.kernels),
    "results.md": (atlas.atlas, learning.door_key, q_learning.pqn),
    "baselines.md": (baselines.baselines,),
    "exploration.md": (exploration.exploration_speed,),
    "viewing.md": (viewing.view_picture, viewing.view_costs),
    "config.md": (catalogue.config_keys,),
    "planning.md": (speed.planning,),
    "minigrid.md": (drop_in.drop_in,),
    "levels.md": (replay.curriculum, replay.study),
    "experiments.md": (experiments.experiments, experiments.mixtures),
    "statistics.md": (verdicts.verdicts, verdicts.intervals),
    "runs.md": (evaluation.run_time, faults.faults, faults.checking),
    "reference.md": (reference.reference,),
    "games.md": (catalogue.games,),
    "rendering.md": (
        catalogue.views,
        multi_agent_pictures.family_pictures,
        evaluation.evaluator_speed,
    ),
    "../README.md": (readme.headlines, readme.learnt),
}
SUITES = {suite.__name__: (page, suite) for page, suites in PAGES.items() for suite in suites}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "suites", nargs="+", choices=SUITES, metavar="SUITE", help=", ".join(SUITES)
    )
    parser.add_argument(
        "--write", action="store_true", help="put each table in its page of the docs"
    )
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    print(hardware())
    for name in arguments.suites:
        page, suite = SUITES[name]
        text = suite()
        print(f"\n{name}\n{text}", flush=True)
        if arguments.write:
            publish(page, name, text)
            for copy in PAGES["../README.md"]:
                publish("../README.md", copy.__name__, copy())


if __name__ == "__main__":
    main()
