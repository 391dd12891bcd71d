"""Threads, files, memory and logs, as every layer uses them."""
