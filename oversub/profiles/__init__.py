"""Generates the reference for those who write profiles. `config.profiles` reads profiles."""
