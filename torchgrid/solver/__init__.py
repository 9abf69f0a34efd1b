"""Exact solutions, by search over a game's own step."""
