"""Counts what a read costs Tensorferry and NIXL on Soft-RoCE, from outside and in the same way.

`guest` and `profile` run on the host, and the rest in the guest. A `*_driver` only moves bytes.
"""
