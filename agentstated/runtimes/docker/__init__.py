"""Engines that speak the Docker API."""
