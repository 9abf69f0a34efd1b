"""Observations: the agent's window, the encodings, and the sprites that pixels are made of."""
