"""Reading a coordinator's metrics."""

from prometheus_client.parser import text_string_to_metric_families


def samples(source, name, /, **labels):
    """Return the samples of one metric that have at least these labels.

    `source` is a running instance, a coordinator inside the test, or the text of a scrape. `name` lacks the
    prefix `coordinator_`.
    """
    if not isinstance(source, str):
        source = source.get("/metrics").text if hasattr(source, "get") else source.metrics.render().decode()
    # Tests poll this, and parsing all the other lines would take most of their time.
    lines = (line for line in source.splitlines(keepends=True) if line.startswith(f"coordinator_{name}"))
    found = (s for family in text_string_to_metric_families("".join(lines)) for s in family.samples)
    return [s for s in found if s.name == f"coordinator_{name}" and labels.items() <= s.labels.items()]


def metric(source, name, /, **labels):
    """Return the sum of the samples that have at least these labels, or 0 if there are none."""
    return sum(sample.value for sample in samples(source, name, **labels))


def only_value(source, name, /, **labels):
    """Return the value of the sample that has these labels. Fail unless there is exactly one."""
    [sample] = samples(source, name, **labels)
    return sample.value


def scheduled_rounds(source, status):
    """Return how many scheduled rounds have ended with this status."""
    return metric(source, "rounds_total", trigger="scheduled", status=status)
