"""Other libraries' names for what torchfp8 does."""
