"""Turning functions of tensors into compiled code, cached on disk.

Only this package uses torch's private names. The modules that do (`direct`, `fingerprint`,
`inductor`, `mending`, `plan` and `tracing`) are imported at the first compile, where a failure can
be caught.
"""
