"""The base class of an algorithm, and the built-in ones."""
