"""The query of a request for the status page."""

from pydantic import BaseModel


class PageQuery(BaseModel):
    """Which part of the status page is wanted."""
