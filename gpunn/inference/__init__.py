"""Running a network outside training: predicting, and looking inside it."""
