"""A user's tasks file as tokens: the questions that a check could fail on, by the contexts that they share."""

import os
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from strata.corpus import Data, chats
from strata.corpus.readers import warn
from strata.defaults import LONG_REPLY_TOKENS, MIN_QUESTIONS, PROMPT_REPLY_TOKENS, REPLY_TOKENS, THINKING_TOKENS
from strata.errors_strata import StrataError
from strata.eval.tasks.grading import ALL, answer_pattern
from strata.eval.tasks.prompts import Context, Question, common_length
from strata.eval.tasks.records import Record, read_records
from strata.eval.tasks.thinking import ThinkingMarkers

_SHOWN = 200  # characters of a prompt's end
_WORDIER = 4  # than a worked solution, a reply may be
_BETWEEN = 4  # tokens between the values of a list


def group(questions: Sequence[Question]) -> list[Context]:
    """Prompts that agree for over half of their length share a context. Both keep the order of `questions`."""
    groups: list[list[Question]] = []
    for question in sorted(questions, key=lambda question: question.tokens.numpy().astype(">u4").tobytes()):
        first = groups[-1][0].tokens if groups else question.tokens[:0]
        if 2 * common_length(first, question.tokens) > max(len(first), len(question.tokens)):
            groups[-1].append(question)
        else:
            groups.append([question])
    place = {question: number for number, question in enumerate(questions)}
    ordered = [sorted(members, key=place.__getitem__) for members in groups]
    return [Context.of(members) for members in sorted(ordered, key=lambda members: place[members[0]])]


@dataclass(eq=False)
class TasksFile:
    """Gives the questions that a check could fail on. `skipped` counts the others, by reason."""

    data: Data
    tokenizer: PreTrainedTokenizerBase
    intact_tokens: int  # a row of so many is seen whole under the plan
    positions: int  # of the model
    reply_tokens: int
    thinking_tokens: int = THINKING_TOKENS
    flag: str = "--tasks"
    # All in the file, even if every question of one is skipped, and whether it has answers.
    tasks: dict[str, bool] = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    reading_notes: list[str] = field(default_factory=list)  # they name files and columns

    def _note(self, note: str) -> None:
        self.reading_notes.append(note)
        warn(note)

    def _without_folder(self, origin: str) -> str:
        """Reports get shared, so they leave out the user's folders."""
        if not isinstance(self.data.source, str | Path) or self.data.hub_id:
            return origin
        return origin.removeprefix(f"{Path(self.data.source).expanduser().parent}{os.sep}")

    @cached_property
    def _markers(self) -> ThinkingMarkers:
        return ThinkingMarkers.of(self.tokenizer, self.data.template_kwargs)

    def _count(self, text: str) -> int:
        return len(chats.token_ids(self.tokenizer, text))

    def _answer_tokens(self, record: Record) -> tuple[int, int]:
        """The fewest that a right reply has, and how many it is given beside `reply_tokens`."""
        if not (lengths := [self._count(answer) for answer in record.answers]):
            return 1, PROMPT_REPLY_TOKENS - REPLY_TOKENS
        if record.match == ALL:
            return sum(lengths), sum(lengths) + _BETWEEN * (len(lengths) - 1)
        return min(lengths), max(*lengths, _WORDIER * self._count(record.solution))

    def _question(self, record: Record) -> Question:
        chat, origin, stops = record.chat, record.origin, ""
        if chat is not None and (record.prompt is None or self.tokenizer.chat_template):
            if record.lead:
                prompt = chats.begin_reply(self.tokenizer, chat, record.lead, origin)
            else:
                prompt = chats.render(self.tokenizer, chat, origin, add_generation_prompt=True)
            ids, last = chats.token_ids(self.tokenizer, prompt), chat.messages[-1]["content"]
        else:
            prompt = last = " ".join(filter(None, [record.prompt, record.lead]))
            ids = self.tokenizer(prompt, verbose=False)["input_ids"]
            is_long = record.solution or record.match == ALL or any("\n" in answer for answer in record.answers)
            if record.answers and not is_long:
                stops = "\n"
        mentions = [match.end() for answer in record.answers for match in answer_pattern(answer).finditer(prompt)]
        room = self.positions - len(ids)
        max_new_tokens = min(self._answer_tokens(record)[1] + self.reply_tokens, room)
        is_thinking = self._markers.opens(prompt)
        may_think = self._markers.is_expected and not (stops or record.lead or self._markers.closes(prompt))
        thinking_tokens = min(self.thinking_tokens, room - max_new_tokens)
        if not record.answers:  # nothing waits for the end of its thinking
            thinking_tokens = min(thinking_tokens, max(self.intact_tokens - len(ids), 0) + LONG_REPLY_TOKENS)
            thinking_tokens = thinking_tokens if is_thinking or may_think else 0
        return Question(
            task=record.task,
            tokens=torch.tensor(ids),
            answers=record.answers,
            text=last.strip()[-_SHOWN:].rpartition("\n\n")[2],
            origin=self._without_folder(origin),
            distance=self._count(prompt[max(mentions) :]) if mentions else None,
            max_new_tokens=max_new_tokens,
            stops=stops,
            match=record.match,
            record_sha256=record.sha256,
            markers=self._markers,
            thinking_tokens=thinking_tokens,
            is_thinking=is_thinking,
            has_long_reply=is_thinking or may_think or bool(record.solution) or not record.answers,
        )

    def _why_skipped(self, record: Record, question: Question) -> str | None:
        if not question.outgrows(self.intact_tokens, question.most_tokens):
            return f"fit within the {self.intact_tokens} tokens that the plan keeps whole"
        if question.max_new_tokens < self._answer_tokens(record)[0]:
            return f"too long for the model's {self.positions} positions"
        return None

    def read(self, selection_hashes: Collection[str] = (), skips_selection: bool = False) -> list[Context]:
        """Every record is read, so that a broken one stops the run before it begins."""
        questions, used = dict[tuple[str, str], Question](), frozenset(selection_hashes)
        tasks, unread = dict[str, bool](), dict[str, None]()
        spelling = dict[str, str]()  # "Mail" joins "mail"
        for stored in read_records(self.data, self.data.records(self._note)):
            label = unicodedata.normalize("NFKC", stored.task).casefold().removesuffix(".")
            record = replace(stored, task=spelling.setdefault(label, stored.task))
            tasks[record.task] = tasks.get(record.task, False) or bool(record.answers)
            unread |= dict.fromkeys(record.unread)
            question = self._question(record)
            key, reason = (question.task, question.sha256), self._why_skipped(record, question)
            if not used.isdisjoint(question.hashes):
                reason = "used to select the plan"
                if not skips_selection:
                    raise StrataError(
                        f"{record.origin} was used to select this plan, so it cannot confirm it. Ask other questions, "
                        "or skip such ones with --skip-selection-documents."
                    )
            if reason or key in questions:
                self.skipped[reason or "duplicate"] += 1
            else:
                questions[key] = question
        skipped = ", ".join(f"{count} {reason}" for reason, count in self.skipped.items())
        if len(questions) < MIN_QUESTIONS:
            beside = f" (skipped: {skipped})" if skipped else ""
            raise StrataError(
                f"{self.flag} gave {len(questions)} usable questions{beside}, but a verdict needs {MIN_QUESTIONS}. "
                "Give more questions whose prompts reach beyond the window."
            )
        if skipped:
            self.notes.append(f"Questions skipped: {skipped}.")
        if unread:
            self._note(f"These columns of {self.flag} hold text that is not asked: {', '.join(map(repr, unread))}.")
        self.tasks = tasks
        return group(list(questions.values()))
