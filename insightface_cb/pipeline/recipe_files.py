"""Where a recipe is and what it says of itself. Neither takes running its file, which loads most of the package."""

import ast
from dataclasses import dataclass
from pathlib import Path

from insightface_cb.errors import UserError
from insightface_cb.system.files import as_path, shipped


@dataclass(frozen=True)
class RecipeInfo:
    recipe: str
    title: str
    needs: str  # the real data


def recipe_folders() -> dict[str, Path]:
    return {path.parent.name: path.parent for path in sorted(shipped("recipes").glob("*/recipe.py"))}


def recipe_folder(name: str) -> Path:
    """By the name of one of ours, or the path of a folder with a `recipe.py`."""
    folder = recipe_folders().get(name, as_path(name)).resolve()
    if not (folder / "recipe.py").is_file():
        raise UserError(f"There is no recipe {name}. Choose from {', '.join(recipe_folders())}.")
    return folder


def recipe_info(folder: Path) -> RecipeInfo:
    file = folder / "recipe.py"
    for node in ast.walk(ast.parse(file.read_bytes(), file)):
        if isinstance(node, ast.Call):
            texts = {one.arg: str(one.value.value) for one in node.keywords if isinstance(one.value, ast.Constant)}
            if "title" in texts and "needs" in texts:
                return RecipeInfo(folder.name, texts["title"], texts["needs"])
    raise UserError(f"{file} does not give its recipe's `title` and `needs` as plain strings. Write them out.")
