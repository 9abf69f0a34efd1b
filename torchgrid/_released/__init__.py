"""Import paths that the released example games used. This folder is on `torchgrid.__path__`, so
`torchgrid.board` and `torchgrid.rng` are found here.
"""
