"""Finds the recipes that ship with the package."""

from pathlib import Path

from certlight import configs
from certlight.errors import InputError, format_suggestion

RECIPE_DIRECTORY = Path(configs.__file__).parent


def get_recipes() -> dict[str, Path]:
    """Return the path of each recipe by name, starting with those on the embedded data."""
    paths = sorted(RECIPE_DIRECTORY.rglob("*.yaml"), key=lambda path: (len(path.parts), path))
    return {path.relative_to(RECIPE_DIRECTORY).as_posix(): path for path in paths}


def find_config(name: str) -> Path:
    """Return the file at the path `name`, or else the recipe of that name."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    recipes = get_recipes()
    recipe_path = recipes.get(name) or recipes.get(f"{name}.yaml")
    if recipe_path is None:
        raise InputError(f"There is no file or recipe {name}.{format_suggestion(name, recipes)} See `certlight list`.")
    return recipe_path
