"""Plumbing that the trainers share and nobody copies."""
