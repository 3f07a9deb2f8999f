"""The data service: datasets, jobs, and the consumers of their elements."""
