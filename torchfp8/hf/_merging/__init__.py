"""Merges PEFT's adapters for an export, in little more memory than the weight.

PEFT's own `merge` decides every value, whatever the kind of adapter. As it stands it holds several
fp32 copies of a weight, so it is run on tensors that only note its large operators (`deferred.py`).
The export then computes a weight from those notes, a band at a time (`formula.py`).
"""
