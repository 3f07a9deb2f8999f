"""Casts and transposes between two Python processes."""
