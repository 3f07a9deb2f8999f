"""Programs that measure the Python package between two processes. Each prints one row."""
