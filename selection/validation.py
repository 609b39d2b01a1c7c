"""A trial: a plan measured on calibration text, by the checks of the verdict that it will get."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from strata.corpus import Window
from strata.eval.checks.answers import AnswersCheck, failed_tasks
from strata.eval.checks.base import Comparison
from strata.eval.checks.by_task import MIN_ITEMS, TASK_FLOOR, retention_of
from strata.eval.checks.recall import RecallCheck
from strata.eval.checks.replies import RepliesCheck
from strata.eval.checks.sequential import ContextCheck, Item, measure_jobs
from strata.eval.pair import Pair
from strata.eval.retention import MIN_RETAINED, USUAL_TAIL, Retained
from strata.eval.tasks.prompts import COPIES
from strata.eval.tasks.question_set import QuestionSet
from strata.eval.tasks.supply import Job, reading_cost
from strata.runtime.forecast import Cost
from strata.runtime.scoring import Scorer, StrataScorer, divergence, log_probabilities
from strata.selection.calibration_set import CalibrationSet
from strata.selection.samples import LEAST_RECALL
from strata.selection.sensitivities import CHECKS, KL, PROSE, RECALL, REPLIES, TASKS

KL_TOKENS = 1024  # of each document
_OF_FIGURES = {"recall": RECALL, "prose": PROSE, "answers": TASKS, "replies": REPLIES}


def share_lost(items: Sequence[Item], tasks_must_pass: bool) -> float:
    """As a verdict sees it: of all items, or of the worst task, by how much of its margin that takes.

    A task has few items, so its own loss is averaged with the whole's, by their counts.
    """
    if (whole := retention_of(items, USUAL_TAIL)) is None:
        return 0.0
    lost, scale = [1 - whole.retained], 1 if tasks_must_pass else (1 - MIN_RETAINED) / (1 - TASK_FLOOR)
    for task in {item.task for item in items}:
        if part := retention_of([item for item in items if item.task == task], USUAL_TAIL):
            lost.append(scale * np.average([1 - part.retained, lost[0]], weights=[part.items, 2 * MIN_ITEMS]))
    return float(max(lost))


@dataclass(frozen=True, eq=False)
class Trial:
    """The dense model's side is computed once, for all plans."""

    calibration: CalibrationSet
    text: Comparison

    @property
    def _documents(self) -> Sequence[Window]:
        return self.text.windows[-self.calibration.contexts // 2 :]

    def _states(self, scorer: Scorer, window: Window) -> torch.Tensor:
        scored = window.predicting[:-1].nonzero()[:, 0]
        positions = scored[:: max(len(scored) // KL_TOKENS, 1)]
        key = "some states", window.tokens_sha256, str(KL_TOKENS), scorer.key
        store, is_dense = self.text.runner.store, scorer is self.text.pair.reference
        return scorer.remembered(store, key, lambda: scorer.states(window.tokens)[positions], is_small=is_dense)

    def kl(self, planned: StrataScorer) -> float:
        dense, documents = self.text.pair.reference, self._documents

        def job(index: int) -> np.ndarray:
            sides = (log_probabilities(dense.head, self._states(side, documents[index])) for side in (dense, planned))
            return np.concatenate([divergence(*blocks) for blocks in zip(*sides, strict=True)])

        return max(float(np.concatenate(self.text.runner.map(job, len(documents), "Measuring a plan's KL")).mean()), 0)

    def items(self, planned: StrataScorer, jobs: Sequence[Job]) -> dict[int, list[Item]]:
        planter, comparison = self.calibration.planter, replace(self.text, pair=Pair(self.text.pair.reference, planned))
        given = None if planter.plants_facts else QuestionSet("", ())
        checks: list[ContextCheck] = [
            RecallCheck(),
            AnswersCheck(given, counts_flips=False),
            RepliesCheck(given, False),
        ]
        rows = measure_jobs(checks, jobs, comparison, planter.tokenizer, "Measuring a plan")
        if given is None:
            left_out = failed_tasks(rows["tasks"])
            rows["tasks"] = [row for row in rows["tasks"] if row.task not in left_out]
        for kind in COPIES:
            accuracies = [row.item.reference for row in rows["retrieval"] if row.item.task == kind]
            if sum(accuracies) < LEAST_RECALL * len(accuracies):
                rows["retrieval"] = [row for row in rows["retrieval"] if row.item.task != kind]
        found = {name: items for check in checks for name, items in check.items(rows[check.section]).items()}
        return {_OF_FIGURES[name]: items for name, items in found.items()}

    def losses(self, planned: StrataScorer, can_copy: bool, with_kl: bool = True) -> tuple[np.ndarray, Retained | None]:
        """In each check, and the recall of random tokens with its interval."""
        losses, items = np.zeros(len(CHECKS)), self.items(planned, self.calibration.trial(can_copy))
        for check, members in items.items():
            losses[check] = share_lost(members, tasks_must_pass=not self.calibration.planter.plants_facts)
        losses[KL] = self.kl(planned) if with_kl else 0
        return losses, retention_of(items[RECALL], USUAL_TAIL)

    def cost(self, words: str, plans: int) -> Cost:
        """The dense model reads each text once, and every plan once."""
        once = reading_cost(words, [context for job in self.calibration.trial() for context in job()])
        lengths = [*once.dense, *(len(window.tokens) for window in self._documents)]
        logits = (plans + 1) * (once.logits // 2 + KL_TOKENS * len(self._documents))
        return replace(once, dense=lengths, planned=lengths * plans, logits=logits)
