"""The fixtures that the tests of the backends and of the repository share."""

from tests.support.store_fixtures import *  # noqa: F403
