"""What the checker reads from a snapshot's name. It calls a snapshot by its name without `.age`."""

import re

SCHEDULED = "scheduled"


def snapshot_in(text):
    """The snapshot's name, from a copy's name or location."""
    return text.rpartition("/")[2].removesuffix(".age")


def time_in(name):
    return int(re.search(r"-(\d{10})(\.zip)?$", name)[1])


def node_in(name):
    return re.search(r"-(n\d)-\d{10}", name)[1]


def prefix_in(name):
    return re.match(r"(.+)-n\d-\d{10}", name)[1]


def place_of(store, node):
    """Return the name of a place that holds copies: "s3", or a node's name for its directory."""
    return "s3" if store == "s3" else node
