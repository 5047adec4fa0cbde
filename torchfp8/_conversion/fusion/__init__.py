"""Recognises norms and gated MLPs, and swaps their classes for fused subclasses."""
