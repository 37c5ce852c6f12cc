"""Packaging. The recipes and the data set descriptions are mapped into the package, so that a wheel has them too."""

import platform
import sys
from pathlib import Path

from setuptools import find_packages, setup

if platform.system() == "Windows" or (platform.system(), platform.machine()) == ("Darwin", "x86_64"):
    sys.exit("error: insightface_cb runs under Linux, and macOS on Apple silicon. Use WSL, or a Linux container.")

RECIPES = [f"insightface_cb.recipes.{file.parent.name}" for file in sorted(Path("recipes").glob("*/recipe.py"))]

setup(
    packages=[*find_packages(include=["insightface_cb*"]), *RECIPES, "insightface_cb.data_manifests"],
    package_dir={"insightface_cb.recipes": "recipes", "insightface_cb.data_manifests": "data_manifests"},
    package_data={"": ["*.csv", "*.json", "*.md", "*.html", "*.jpg", "py.typed"]},
)
