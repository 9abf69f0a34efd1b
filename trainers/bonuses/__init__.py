"""Exploration bonuses: the base class `Bonus`, the built-in ones, and a bonus's own value head."""
