"""Sets up a model with its optimizer, or under a trainer."""
