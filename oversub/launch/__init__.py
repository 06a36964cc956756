"""Starts a process under oversub, passes oversub on to its children, and ends it."""
