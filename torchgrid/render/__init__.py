"""Pictures of a state, and the videos and windows that they go to."""
