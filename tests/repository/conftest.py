"""The fixtures that the tests of the backends and of the repository share."""

from tests.support.stores import bucket, make_s3, open_spool, proxied, proxy, put, site  # noqa: F401
