"""`torchgrid solve`."""

import argparse
from typing import Any

from torchgrid.cli.options import add_game_arguments, game_options
from torchgrid.factory import make
from torchgrid.filming import film
from torchgrid.render.video import checked_path
from torchgrid.render.viewer import view_of
from torchgrid.solving import solve


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("solve", help="find a shortest solution of one level")
    add_game_arguments(parser)
    parser.add_argument("--max-states", type=int, default=2_000_000, metavar="N")
    parser.add_argument("--video", metavar="PATH", help="film it as .mp4, .webm or .gif")
    parser.add_argument("--view", default=0, metavar="V", help="of the video: 0, 1 or 2")
    parser.set_defaults(run=_solve)


def _solve(arguments: argparse.Namespace) -> None:
    video, view = arguments.video and checked_path(arguments.video), view_of(arguments.view)
    options = game_options(arguments)
    options["compile"] = bool(options["compile"])  # one level is solved before it would compile
    env = make(arguments.id, seed=arguments.seed, **options)
    env.reset(level_ids=None if arguments.level is None else [arguments.level])
    print(f"level {int(env.sim.state['level_id'])}\n{env.state_text()}")

    solution = solve(env, arguments.max_states)
    if not solution.solved:
        advice = ": raise --max-states or --env.max-steps" if solution.budget_reached else ""
        print(solution.status[0] + advice)
        return
    episode, names = solution.episode(), env.sim.game.actions
    print(f"solved in {len(episode.actions)} steps, with return {float(solution.returns):.4g}")
    print(", ".join(names[action] for action in episode.actions))
    if video:
        film(episode, video, view, caption=True)
        print(f"filmed {arguments.video}")
