"""Reading a coordinator's metrics."""

from prometheus_client.parser import text_string_to_metric_families


def samples(text, name):
    """The samples of one metric, named without its prefix."""
    # Tests poll this, and parsing all the other lines would take most of their time.
    lines = (line for line in text.splitlines(keepends=True) if line.startswith(f"coordinator_{name}"))
    families = text_string_to_metric_families("".join(lines))
    return [s for family in families for s in family.samples if s.name == f"coordinator_{name}"]
