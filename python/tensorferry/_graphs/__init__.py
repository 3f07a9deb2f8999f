"""Building graphs, and offering Python functions as ops."""
