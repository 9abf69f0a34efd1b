"""`view`, which writes one web page of runs' curves and episodes. docs/viewing.md is its manual.

Python computes every number and draws every tile. The scripts in `web/` only display them.

| file | job |
|---|---|
| `viewing.py`, `options.py` | `view` itself, and the checks of its arguments |
| `runs.py`, `curves.py` | finding the runs, and reading their settings, scores and curves |
| `policies.py`, `selection.py` | playing every policy, and choosing which episodes to show |
| `checkpoints.py`, `transcripts.py` | the two kinds of policy: a network and a language model |
| `replay.py`, `bonuses.py`, `pictures.py` | an episode's states and rewards, bonuses, and tiles |
| `contents.py`, `packing.py` | the data that the scripts read, and its compression |
| `document.py` | the HTML file |
"""
