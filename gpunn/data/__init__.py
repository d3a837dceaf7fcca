"""The user's arrays: checking them, and which rows a model takes."""
