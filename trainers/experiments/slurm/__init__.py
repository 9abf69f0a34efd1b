"""Seeing runs through on a Slurm cluster. Only a submitit executor leads to its import."""
