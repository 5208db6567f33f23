"""From a data file to a run folder: the recipe, its scores, and what it stores."""
