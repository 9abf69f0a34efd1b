"""A network for BabyAI's mazes: a map that it builds itself, read as the instruction directs."""
