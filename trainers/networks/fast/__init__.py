"""Faster ways to the built-in network's results, which the collector and the updater take."""
