"""The report: `plots` draws the figures, `gallery` chooses them and `page` lays them out."""

from . import plots
from .page import write_report

__all__ = ["plots", "write_report"]
