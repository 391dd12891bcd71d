"""`coordinator check`: a module per subject. They run at once, and none can stop another."""
