"""Times as Kubernetes writes them."""

from datetime import UTC, datetime, timedelta

CLOCK_TOLERANCE = timedelta(minutes=5)  # A copy that is dated further ahead is from a wrong clock.


def now() -> datetime:
    return datetime.now(UTC)


def format_time(time: datetime) -> str:
    return time.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def parse_time(text: object) -> datetime | None:
    try:
        time = datetime.fromisoformat(str(text))
    except ValueError:
        return None
    return time if time.tzinfo else time.replace(tzinfo=UTC)
