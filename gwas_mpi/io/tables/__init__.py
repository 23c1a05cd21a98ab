"""Text, IDs and users' tables."""
