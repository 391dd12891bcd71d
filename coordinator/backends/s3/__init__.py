"""The S3 backend. Nothing outside this package imports aiobotocore or botocore, which are slow to load.

Start with `backend.py`. Below it, `bucket.py` sends one request with its retries, `client.py` signs it,
`transport.py` puts it on the wire, and `errors.py` explains a failure. `upload.py` streams a large object.
"""
