"""Reading a coordinator's metrics."""

from prometheus_client.parser import text_string_to_metric_families


def samples(text, name):
    """The samples of one metric, named without its prefix."""
    families = text_string_to_metric_families(text)
    return [s for family in families for s in family.samples if s.name == f"coordinator_{name}"]
