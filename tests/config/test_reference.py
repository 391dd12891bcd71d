"""The table in docs/settings.md matches the declared settings."""

from pathlib import Path

from coordinator.config.reference import with_table


def test_the_settings_page_is_current():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text("utf-8")
    assert page == with_table(page), "run 'make docs'"
