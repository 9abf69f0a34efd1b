"""Levels as text: drawn maps and Sokoban files, read and written."""
