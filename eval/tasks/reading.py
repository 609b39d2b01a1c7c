"""A user's tasks file: one record a question, with `messages` or `prompt`, and `answer`."""

import ast
import math
import os
import re
import reprlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from strata.corpus import Data, chats
from strata.corpus.readers import CHAT_NAMES, PROMPT_NAMES, check_size, check_text, explained, matching, warn
from strata.defaults import MIN_QUESTIONS
from strata.errors_strata import StrataError
from strata.eval.tasks.answering import Context, Question, common_length
from strata.eval.tasks.grading import answer_pattern

UNNAMED = "questions"  # the task of a record that names none

_ANSWER_NAMES, _TASK_NAMES = (("answer",), ("answers",)), (("task",),)
_SHOWN = 200  # characters of a prompt's end
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_SPELLED_LIST = re.compile(rf"\s*+\[(?:\s*+{_QUOTED}\s*+,?)*+\s*+\]\s*+")  # as a CSV cell holds one


def _is_blank(value: Any) -> bool:
    return (
        value is None or (isinstance(value, float) and math.isnan(value)) or (type(value) is str and not value.strip())
    )


def _cell(record: Mapping[str, Any], names: Sequence[Sequence[str]], origin: str) -> Any:
    """None if it is absent or blank."""
    found = matching((name for name, value in record.items() if not _is_blank(value)), None, names)
    if len(found) > 1:
        raise StrataError(f"{origin} has both {found[0]!r} and {found[1]!r}. Keep one of them.")
    return record[found[0]] if found else None


def _answers(value: Any, origin: str) -> tuple[str, ...]:
    if isinstance(value, str) and _SPELLED_LIST.fullmatch(value):
        with explained(f"{origin}: its answers {value!r:.40} cannot be read"):
            value = [ast.literal_eval(item) for item in re.findall(_QUOTED, value)]
    answers = []
    for item in np.asarray(value, dtype=object).tolist() if isinstance(value, list | tuple | np.ndarray) else [value]:
        if isinstance(item, float) and item.is_integer():  # a table with a gap stores whole numbers so
            item = int(item)
        if not isinstance(item, str | int | float | None):
            raise StrataError(f"{origin}: an answer must be a string or a list of them, not {reprlib.repr(item):.60}.")
        answers += [] if _is_blank(item) else [check_text(str(item), origin).strip()]
    if not answers:
        raise StrataError(f"{origin} has no `answer`. Give a string, or a list of which any one counts.")
    return tuple(answers)


def _messages(record: Mapping[str, Any], column: str, origin: str) -> chats.Conversation:
    chat = chats.read_conversation(record, [column], origin)
    if not chat.messages or chat.messages[-1]["role"] == "assistant" or not chat.messages[-1]["content"].strip():
        raise StrataError(f"{origin}: its turns must end with the question. Put the assistant's reply in `answer`.")
    return chat


def group(questions: Sequence[Question]) -> list[Context]:
    """Prompts that agree for over half of their length share a context. Both keep the order of `questions`."""
    groups: list[list[Question]] = []
    for question in sorted(questions, key=lambda own: own.tokens.numpy().astype(">u4").tobytes()):
        first = groups[-1][0].tokens if groups else question.tokens[:0]
        if 2 * common_length(first, question.tokens) > max(len(first), len(question.tokens)):
            groups[-1].append(question)
        else:
            groups.append([question])
    place = {question: number for number, question in enumerate(questions)}
    ordered = [sorted(own, key=place.__getitem__) for own in groups]
    return [Context.of(own) for own in sorted(ordered, key=lambda own: place[own[0]])]


@dataclass(eq=False)
class TasksFile:
    """Gives the questions that a check could fail on. `skipped` counts the others, by reason."""

    data: Data
    tokenizer: PreTrainedTokenizerBase | None
    reach: int  # a prompt of so many tokens is seen whole under the plan
    positions: int  # of the model
    reply_tokens: int
    skipped: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    def _note(self, note: str) -> None:
        self.notes.append(note)
        warn(note)

    def _without_folder(self, origin: str) -> str:
        """Reports get shared, so they leave out the user's folders."""
        if not isinstance(self.data.source, str | Path) or self.data.hub_id:
            return origin
        return origin.removeprefix(f"{Path(self.data.source).expanduser().parent}{os.sep}")

    def _question(self, record: Any, origin: str, tokenizer: PreTrainedTokenizerBase) -> Question:
        def count(text: str) -> int:
            return len(chats.token_ids(tokenizer, text))

        record = record if isinstance(record, Mapping) else {}
        filled = [name for name, value in record.items() if not _is_blank(value)]
        if len(found := matching(filled, None, [CHAT_NAMES + PROMPT_NAMES])) != 1:
            raise StrataError(f"{origin} needs either `messages` or `prompt`, and `answer`. It has {filled!r:.200}.")
        answers, given = _answers(_cell(record, _ANSWER_NAMES, origin), origin), record[found[0]]
        if isinstance(given, str) and not chats.holds_turns(given) and matching(found, None, [PROMPT_NAMES]):
            check_size(len(given), origin)
            prompt = last = check_text(given, origin).strip(" ")  # a final space would be a token of its own
            ids = tokenizer(prompt, verbose=False)["input_ids"]
            stops = "" if any("\n" in answer for answer in answers) else "\n"
        else:
            chat = _messages(record, found[0], origin)
            prompt = chats.render(tokenizer, chat, origin, add_generation_prompt=True)
            ids, last, stops = chats.token_ids(tokenizer, prompt), chat.messages[-1]["content"], ""
        mentions = [match.end() for answer in answers for match in answer_pattern(answer).finditer(prompt)]
        task = _cell(record, _TASK_NAMES, origin)
        return Question(
            task=UNNAMED if task is None else check_text(str(task), origin).strip(),
            tokens=torch.tensor(ids),
            answers=answers,
            text=last.strip()[-_SHOWN:].rpartition("\n\n")[2],
            origin=self._without_folder(origin),
            distance=count(prompt[max(mentions) :]) if mentions else None,
            max_new_tokens=min(max(map(count, answers)) + self.reply_tokens, self.positions - len(ids)),
            stops=stops,
        )

    def read(self, selection_hashes: Collection[str] = (), skips_selection: bool = False) -> list[Context]:
        """Every record is read, so that a broken one stops the run before it begins."""
        if self.tokenizer is None:
            raise StrataError("The model has no tokenizer, so it cannot read --tasks. Save one beside it.")
        questions, used = dict[str, Question](), frozenset(selection_hashes)
        for origin, record in self.data.records(self._note):
            if isinstance(record, Mapping) and all(map(_is_blank, record.values())):
                continue
            question = self._question(record, origin, self.tokenizer)
            if (key := question.sha256) in used and not skips_selection:
                raise StrataError(
                    f"{origin} was used to select this plan, so it cannot confirm it. Ask other questions, or skip "
                    "such ones with --skip-selection-documents."
                )
            needed = min(len(chats.token_ids(self.tokenizer, answer)) for answer in question.answers)
            reasons = {
                f"fit within the {self.reach} tokens that the plan keeps whole": len(question.tokens) <= self.reach,
                f"too long for the model's {self.positions} positions": question.max_new_tokens < needed,
                "duplicate": key in questions,
                "used to select the plan": key in used,
            }
            if reason := next((reason for reason, holds in reasons.items() if holds), None):
                self.skipped[reason] += 1
            else:
                questions[key] = question
        skipped = ", ".join(f"{count} {reason}" for reason, count in self.skipped.items())
        if len(questions) < MIN_QUESTIONS:
            raise StrataError(
                f"--tasks gave {len(questions)} usable questions{f' (skipped: {skipped})' * bool(skipped)}, "
                f"but a verdict needs {MIN_QUESTIONS}. Give more questions whose prompts reach beyond the window."
            )
        self.notes += [f"Questions skipped: {skipped}."] * bool(skipped)
        return group(list(questions.values()))
