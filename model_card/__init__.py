"""A report in words: the card of a finished folder, a confirmation's page, and the summary that both share."""

from strata.model_card.frontier_plot import draw_frontier
from strata.model_card.head_map import draw_head_map
from strata.model_card.page import render_page
from strata.model_card.render import render_card
from strata.model_card.summary import summarize

__all__ = ["draw_frontier", "draw_head_map", "render_card", "render_page", "summarize"]
