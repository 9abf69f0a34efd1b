"""Stepping on a GPU, where every row is reset under a mask so that the host never waits."""
