"""Moved to `paths`."""

from insightface_cb.data.paths import anchored, at_hand

__all__ = ["anchored", "at_hand"]
