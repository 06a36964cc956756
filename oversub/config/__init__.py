"""Declares the settings and reads them from flags, keywords, variables and profiles."""
