"""Finds a model's sites, and swaps the classes of the modules that hold them."""
