"""The games, one file each, with the rules that a family shares beside them."""
