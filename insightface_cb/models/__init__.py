"""Face models: opening a MODEL, and the embeddings that it gives."""

import importlib


def __getattr__(name: str) -> object:
    """`open_model` was documented here. It loads ONNX, which those who only read embeddings should not wait for."""
    if name != "open_model":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.embedder").open_model
