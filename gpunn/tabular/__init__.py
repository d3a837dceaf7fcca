"""Modelling a table: the recipe, validation, intervals and explanations."""
