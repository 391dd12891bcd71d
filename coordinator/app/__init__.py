"""The wiring of the parts, and what runs unattended."""
