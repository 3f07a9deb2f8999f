"""The parts of a cluster that a program starts: `Master`, `Worker` and `Client`."""
