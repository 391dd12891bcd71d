"""The S3 backend. Nothing outside this package imports aiobotocore or botocore."""
