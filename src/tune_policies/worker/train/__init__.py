"""Joins the workers of Ray Train to the trial that started them."""
