"""A few stretches of a recording that stand for all of it."""

from collections import Counter
from collections.abc import Iterable

from tuner.workload.conversations import Conversations
from tuner.workload.run import Entry, Run

WHOLE_UP_TO = 12  # requests
STRETCH = 3


def excerpts(conversations: Conversations) -> tuple[Run, Run]:
    """For the search, with the longest request, and for confirmation, mostly with others."""
    requests = conversations.requests
    count = len(requests)
    if count <= WHOLE_UP_TO:
        whole = run_of(conversations, range(count))
        return whole, whole
    longest = max(range(count), key=lambda place: requests[place].size)
    searched = _stretches(conversations, [count // 6, count // 2, longest])
    confirmed = _stretches(conversations, [count * n // 8 for n in (1, 3, 5, 7)])
    return run_of(conversations, searched), run_of(conversations, confirmed)


def _stretches(conversations: Conversations, ends: list[int]) -> set[int]:
    """With one request of each kind that they would miss."""
    timed = {place for end in ends for place in range(max(end - STRETCH + 1, 0), end + 1)}
    kinds = _kinds(conversations)
    for kind in set(kinds) - {kinds[place] for place in timed}:
        alike = [place for place, own in enumerate(kinds) if own == kind]
        timed.add(alike[len(alike) // 2])
    return timed


def run_of(conversations: Conversations, places: Iterable[int]) -> Run:
    """First turns, later turns and side calls each keep their share of the recording."""
    timed = set(places)
    kinds = _kinds(conversations)
    recorded = Counter(kinds)
    sampled = Counter(kinds[place] for place in timed)
    played = sorted(timed.union(*(_needed_before(conversations, place) for place in timed)))
    entries = []
    for place in played:
        weight = recorded[kinds[place]] / sampled[kinds[place]] * len(timed) / len(kinds)
        is_continued = conversations.successors.get(place) in timed
        entries.append(
            Entry(
                request=conversations.requests[place],
                weight=weight if place in timed else 0,
                number=place + 1,
                turn=conversations.turns[place],
                answered=conversations.answered(place) if is_continued else None,
            )
        )
    return Run(tuple(entries))


def _needed_before(conversations: Conversations, place: int) -> set[int]:
    """What left this request's start in the cache, and what may have displaced it."""
    requests = conversations.requests
    needed = {place - 1} if place else set()
    if link := conversations.links.get(place):
        return needed | {link.previous}
    start = requests[place].turns[0]
    alike = (n for n in range(place - 1, -1, -1) if requests[n].turns[0] == start)
    return needed | {next(alike, place)}


def _kinds(conversations: Conversations) -> list[int]:
    """0 for a side call, 1 for a first turn, and 2 for a later one."""
    return [min(turn, 2) for turn in conversations.turns]
