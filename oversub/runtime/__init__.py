"""Keeps the budgets of this process, and reports on them."""
