"""Measurements beside other libraries, and the tables and plots of the docs."""
