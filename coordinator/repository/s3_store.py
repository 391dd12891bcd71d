"""The repository that the `etcd-s3` settings describe. Importing it loads the S3 library, which is slow."""

from pathlib import Path

from coordinator.backends.s3.backend import S3Backend
from coordinator.config.repositories import S3
from coordinator.config.s3 import S3Options
from coordinator.core.names import Distribution
from coordinator.repository.repository import Repository


class S3Store(Repository):
    """The repository named "s3", in one folder of a bucket."""

    backend: S3Backend

    def __init__(self, options: S3Options, distribution: Distribution, cache_dir: Path | None = None) -> None:
        super().__init__(S3Backend(options), S3, distribution, cache_dir=cache_dir)

    async def configure(self, options: S3Options) -> None:
        """Use these options for later calls. Calls in flight end in the place where they began."""
        backend = self.backend
        if options.place != backend.place:
            self._use(S3Backend(options))
            await backend.close()
        elif options != backend.address:
            await backend.renew(options)
