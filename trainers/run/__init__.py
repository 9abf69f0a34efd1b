"""A training run: its loop, folder, checkpoint, log and evaluations."""
