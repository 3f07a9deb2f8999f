"""Converts between callers' tensors (PyTorch, NumPy, DLPack) and the library's."""
