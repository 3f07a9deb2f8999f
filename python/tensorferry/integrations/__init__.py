"""Adapters through which frameworks load Tensorferry. Each imports only its own framework."""
