"""`oversub doctor`: what this machine offers, what oversub would do on it, and what to cure."""
