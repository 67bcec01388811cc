"""How torch reaches each back end."""
