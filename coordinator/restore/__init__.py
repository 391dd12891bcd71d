"""Getting data back, and proving ahead of time that it will come back."""
