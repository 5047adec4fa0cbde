"""What outlives one call of a layer: delayed histories, autocast regions and reused weights."""
