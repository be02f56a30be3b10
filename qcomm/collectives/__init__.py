"""Who sends which encoded chunk to whom. Encoded bytes are never summed."""
