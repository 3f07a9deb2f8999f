"""Delta weight sync of distilgpt2 under real AdamW steps."""
