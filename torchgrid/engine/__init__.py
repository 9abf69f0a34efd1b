"""The engine: it owns the state, steps it, restarts ended rows and supplies their levels."""
