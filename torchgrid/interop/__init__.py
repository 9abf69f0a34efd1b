"""Ways in from MiniGrid and Gymnasium. Neither is imported until it is needed."""
