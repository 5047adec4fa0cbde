"""Quantized tensors and their layouts."""
