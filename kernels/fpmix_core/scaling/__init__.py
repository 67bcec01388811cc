"""A loss scaler's stored form."""
