"""Scoring and filming policies."""
