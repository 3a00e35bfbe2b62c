"""The `list` command, which prints the recipes grouped by data set."""

from itertools import groupby

from certlight.trainers.config.recipes import get_recipes


def list_recipes() -> None:
    """Print the name and the summary of each recipe, grouped by data set."""
    recipes = get_recipes()
    name_width = max(map(len, recipes))
    lines = []
    for directory, names in groupby(recipes, lambda name: name.rpartition("/")[0]):
        lines.append(f"\n{directory}:" if directory else "On the embedded data, with no download:")
        for name in names:
            summary = recipes[name].read_text("utf-8").partition("\n")[0].removeprefix("# ")
            lines.append(f"  {name:{name_width}}  {summary}")
    print("\n".join(lines))
