"""Observations in words, prompts for a language model, and reading its answers."""
