"""Schedules that do not tick during the tests. `@yearly` and `@daily` would, at New Year or at midnight."""

from datetime import UTC, datetime, timedelta

_NOW = datetime.now(UTC)

YEARLY = f"TZ=UTC 0 0 1 {(_NOW + timedelta(days=183)).month} *"
DAILY = f"TZ=UTC 0 {(_NOW + timedelta(hours=12)).hour} * * *"
