"""Datasets as users have them on disk: a file for each format, and what several of them share."""
