"""One tensor from a root to several receivers, each on a host and a link of its own."""
