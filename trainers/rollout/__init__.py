"""Collecting experience: acting in a batch of environments, shaping the rewards, level replay."""
