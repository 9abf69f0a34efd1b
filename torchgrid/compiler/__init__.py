"""Turning functions of tensors into compiled code, cached on disk."""
