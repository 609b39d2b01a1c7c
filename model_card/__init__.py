"""The card of a finished folder, and the summary of a report that it shares with the commands."""

from strata.model_card.render import render_card
from strata.model_card.summary import summarize

__all__ = ["render_card", "summarize"]
