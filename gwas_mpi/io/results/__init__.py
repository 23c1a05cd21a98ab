"""The files that commands write, and their readers."""
