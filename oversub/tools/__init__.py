"""The commands other than `oversub run`."""
