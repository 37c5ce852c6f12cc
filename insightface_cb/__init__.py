"""Class-balanced training and gallery sampling for face recognition."""

__version__ = "0.1.0"
