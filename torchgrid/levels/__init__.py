"""Levels as data: reading and printing text, banks, and choosing the next level."""
