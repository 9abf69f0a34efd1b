"""Recorded episodes, playing them again, and reading one row for a picture."""
