"""Proximal policy optimisation. Its public names are in `torchgrid.trainers.ppo`."""
