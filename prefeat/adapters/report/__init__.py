"""One self-contained HTML page about what a store holds: `prefeat report`."""

from prefeat.adapters.report.page import write_report

__all__ = ["write_report"]
