"""Sets up a model and its optimizer, and checks an install."""
