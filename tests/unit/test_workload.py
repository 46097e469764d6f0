import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.chats import Listener
from tuner.core.outcome import Timing
from tuner.workload.player import Player
from tuner.workload.prefix import end_of_shared_prefix
from tuner.workload.request import Request
from tuner.workload.run import Entry, Run
from tuner.workload.workload import Workload


def sizes(workload, confirming):
    mix = workload.mix(confirming=confirming)
    return {workload.runs[place].size: share for place, share in mix.items()}


def test_the_search_has_the_longest_and_confirmation_has_others_and_both_stand_for_all():
    given = [Request({"prompt": "x" * n}, "", weight=3 if n < 50 else 1) for n in range(1, 201)]
    searched, confirmed = (sizes(Workload(given), side) for side in (False, True))
    assert len(searched) == 3 and 200 in searched and not searched.keys() & confirmed.keys()
    mean = sum(r.size * r.weight for r in given) / sum(r.weight for r in given)
    for chosen in (searched, confirmed):
        assert sum(size * share for size, share in chosen.items()) == pytest.approx(mean, rel=0.1)


def test_a_request_that_is_most_of_the_workload_is_confirmed_on_too():
    given = [Request({"prompt": "x" * n}, "") for n in [*range(1, 11), *[99] * 90]]
    assert sizes(Workload(given), True)[99] > 0.89


@given(st.lists(st.tuples(st.text("ab ", max_size=3), st.text("ab ", max_size=6)), min_size=1))
def test_only_what_all_requests_share_comes_before_the_nonce(texts):
    requests = [Request({"system": system, "prompt": prompt}, "") for system, prompt in texts]
    spot = end_of_shared_prefix(requests)
    (start,) = {request.marked(spot, "#").text.partition("#")[0] for request in requests}
    assert all(request.marked(spot, "").turns == request.turns for request in requests)
    assert all(request.opener(spot, "#").text.startswith(f"{start}#") for request in requests)
    assert len(set(texts)) > 1 or start == ""


def test_a_shared_system_text_and_lead_come_before_the_nonce():
    requests = [Request({"system": "Be brief.", "prompt": f"Explain: a{end}"}, "") for end in "bc"]
    assert requests[0].marked(end_of_shared_prefix(requests), "#").text == "Be brief.\nExplain: #ab"


def test_a_requests_own_fields_outrank_those_that_the_client_adds_to_all():
    own = {"prompt": "Why?", "think": False, "options": {"seed": 2}}
    workload = Workload([Request(own, "")], {"seed": 1, "num_ctx": 512}, think=True)
    assert workload.as_sent(workload.longest) == own | {"options": {"seed": 2, "num_ctx": 512}}
    assert workload.as_sent(Request({"prompt": "Hi"}, ""))["think"] is True


def test_a_run_may_reuse_the_warm_up_and_its_own_work_but_not_that_of_another_run():
    requests = [Request({"system": "Be brief.", "prompt": text}, "") for text in ("a", "b c")]
    player = Player(Workload(requests))
    sender = Listener()
    player.warm_up(lambda request: Timing(1, 2, prompt_tokens=10, answer_tokens=2))
    for _ in range(2):
        assert len(player.play(Run(tuple(map(Entry, requests))), sender)) == 2
    steps = sender.steps
    assert [step.cacheable_tokens for step in steps] == [10, 35] * 2
    systems, nonces, prompts = zip(*(step.request.text.split("\n") for step in steps), strict=True)
    assert (systems, prompts) == (("Be brief.",) * 4, ("a", "b c") * 2)
    assert nonces[0] == nonces[1] and nonces[2] == nonces[3] and nonces[0][0] != nonces[2][0]
