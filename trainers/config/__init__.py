"""The settings of a run, and the files, flags and presets that give them."""
