"""Exporting a policy as a file that runs without torchgrid. `export.py` is the entry point."""
