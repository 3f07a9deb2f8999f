"""`Session` and what it returns: transfers, publications, pools and steps."""
