"""Finds credentials, and hides them before anything is stored."""
