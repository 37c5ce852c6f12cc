"""Faces that the product draws itself, so that every recipe runs without a download."""

VERSION = 1  # raise it when the drawing changes
