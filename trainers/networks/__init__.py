"""The built-in network and its layers."""
