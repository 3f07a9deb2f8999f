"""The hand-over of a KV cache between two real vLLM servers."""
