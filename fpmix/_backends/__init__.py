"""How JAX reaches each back end."""
