"""Stepping on the CPU, where the host reads which rows ended and resets only those."""
