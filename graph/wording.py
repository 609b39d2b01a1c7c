"""The English of semantic cases. An adapter learns which words ask for which role from these questions."""

from collections.abc import Sequence

import numpy as np

Program = tuple[str, ...]

DEFAULT_ROLES = ("ARG0", "ARG1", "ARG2", "ARGM-TMP", "ARGM-LOC", "ARGM-MNR")
EVENT_NOUNS = ("sale", "trade", "loan", "gift", "deal", "transfer", "delivery", "exchange")

# Any other role is called by its own name.
ROLE_WORDS = {
    "ARG0": "agent",
    "ARG1": "theme",
    "ARG2": "recipient",
    "ARG3": "source",
    "ARG4": "goal",
    "ARGM-ADJ": "quality",
    "ARGM-ADV": "circumstance",
    "ARGM-CAU": "cause",
    "ARGM-DIS": "connective",
    "ARGM-LOC": "place",
    "ARGM-MNR": "manner",
    "ARGM-MOD": "modal",
    "ARGM-NEG": "negation",
    "ARGM-PRP": "purpose",
    "ARGM-TMP": "time",
    "nsubj": "subject",
    "obj": "object",
    "iobj": "recipient",
    "obl": "oblique",
    "advmod": "adverb",
    "advcl": "clause",
    "aux": "auxiliary",
    "ccomp": "statement",
    "cop": "copula",
    "xcomp": "complement",
}

# These end where the answer is due.
_STEMS = (
    "The {role} of {event} was",
    "The {role} in {event} is",
    "In {event}, the {role} was",
    "As for {event}, its {role} is",
    "For {event}, the {role}:",
    "The {role} that belongs to {event} is",
    "About {event}: the {role} was given as",
    "We were told that the {role} for {event} happened to be",
    "Earlier, {event} had the {role}",
    "According to the text, the {role} of {event} is called",
    "Name the {role} of {event}:",
    "What was the {role} in {event}?",
)
# These go on with any of the cues.
_REQUESTS = (
    "Q: What was the {role} of {event}?",
    "Who or what is the {role} in {event}?",
    "Question: which {role} did {event} have?",
    "Give the {role} for {event}.",
    "Think of {event}. Do you know its {role}?",
    "Please state the {role} of {event}, as it was said above.",
    "Who was the {role}?",
    "Can you say what {role} goes with {event}?",
)
_CUES = ("A:", "Answer:", "It was", "It is", "The answer is", "Yes:", "That is", "I believe it must be", "Of course,")
# About half of the questions are of each kind.
QUESTIONS = (*_STEMS * 5, *(f"{request} {cue}" for request in _REQUESTS for cue in _CUES))
# Never trained or tuned on.
NEW_QUESTIONS = (
    "Remember {event}? Its {role}, if I am not mistaken, went by",
    "Checking the record of {event} for a {role} turns up",
    "I need one detail from {event}, namely the {role}. Response:",
    "Concerning {event}, whom or what should we list as {role}? Surely",
)


def role_words(roles: Sequence[str]) -> dict[str, str]:
    """No two roles share a word, or a question could not tell them apart."""
    words = [ROLE_WORDS.get(role, role) for role in roles]
    return {role: word if words.count(word) == 1 else role for role, word in zip(roles, words, strict=True)}


def question(templates: Sequence[str], words: Sequence[str], event: str, rng: np.random.Generator) -> str:
    """`words` name a program's roles. Two of them read as in "the theme's agent"."""
    return templates[int(rng.integers(len(templates)))].format(role="'s ".join(words), event=event)
