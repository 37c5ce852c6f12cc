"""Face models: opening a MODEL, and the embeddings that it gives."""
