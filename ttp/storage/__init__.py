"""The run directory and the formats stored in it."""
