"""Where copies live: the local directory and S3."""
