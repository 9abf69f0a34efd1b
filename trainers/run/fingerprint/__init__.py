"""Fingerprints of user code: all that it consists of and refers to, as text that can be stored."""
