"""Taking some of a user's questions, so that every task stays among them whatever the order of the file."""

from collections import Counter
from collections.abc import Iterable, Sequence

from strata.eval.tasks.prompts import Context, Question, keeping

_LEAST_KEPT = 12  # of a task, so that the reference can miss some and still leave it a verdict


def count_by_task(contexts: Iterable[Context]) -> Counter[str]:
    return Counter(question.task for context in contexts for question in context.questions)


def _shuffled(contexts: Sequence[Context]) -> list[Context]:
    """In the order of their hashes."""
    return sorted(contexts, key=lambda context: min(question.hashes for question in context.questions))


def mixed(contexts: Sequence[Context]) -> list[Context]:
    """So that any first part has every task in its share, whatever the order of the file."""
    sizes, seen, places = count_by_task(contexts), Counter[str](), dict[Context, float]()
    for context in _shuffled(contexts):
        counts = count_by_task([context])
        places[context] = min(seen[task] / sizes[task] for task in counts)
        seen += counts
    return sorted(places, key=places.__getitem__)


def split_contexts(contexts: Sequence[Context], least: int = _LEAST_KEPT) -> tuple[list[Context], list[Context]]:
    """Those that stay, and those taken out, with up to a third of each task. No task is left with fewer than `least`.

    A context goes whole, since its questions are not independent.
    """
    spare = Counter({task: min(count // 3, count - least) for task, count in count_by_task(contexts).items()})
    taken = []
    for context in _shuffled(contexts):
        counts = count_by_task([context])
        if all(count <= spare[task] for task, count in counts.items()):
            spare.subtract(counts)
            taken.append(context)
    gone = set(taken)
    return [context for context in contexts if context not in gone], taken


def sample_questions(contexts: Sequence[Context], count: int) -> list[Context]:
    """At most `count` questions, from few contexts, in equal shares for the tasks. A small task is taken whole."""
    sizes, quotas = count_by_task(contexts), Counter[str]()
    for place, task in enumerate(sorted(sizes, key=lambda task: (sizes[task], task))):
        quotas[task] = min(sizes[task], (count - quotas.total()) // (len(sizes) - place))
    chosen = set[Question]()
    for context in _shuffled(contexts):
        for question in sorted(context.questions, key=lambda question: question.hashes):
            if quotas[question.task] > 0:
                quotas[question.task] -= 1
                chosen.add(question)
    return keeping(contexts, chosen.__contains__)
