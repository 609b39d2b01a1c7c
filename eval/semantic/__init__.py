"""The semantic confirmation: cases, their controls, and the counts."""
