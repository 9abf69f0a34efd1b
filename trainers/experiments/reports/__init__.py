"""Reports that compare finished runs. `report.py` has the entry point.

| step | modules |
|---|---|
| read each run | `results`, with `setups` and `metrics` |
| pool the runs that differ only in seed and task | `groups`, with `code_comparison` |
| name and order the groups | `labels`, `selection` |
| compare them | `summary`, with `statistics` |
| write the tables | `markdown`, `latex`, `csv_tables` |
| plot the curves | `figure`, with `curves` |
"""
