"""Runs many episodes concurrently. Each goes on as soon as its sampled turn or its tool's result is ready."""

from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from frictive.rollout.episodes.episode import Episode
from frictive.rollout.episodes.playing import Play
from frictive.rollout.episodes.session import EnvironmentFailure
from frictive.rollout.episodes.worker import run_here
from frictive.rollout.event_loop import in_background
from frictive.rollout.sampling import Request, Sampler

GRACE = 0.02  # seconds for which an idle sampler waits for further answers, so that their turns start together


def play_all(
    plays: dict[int, Play], sampler: Sampler, *, on_main_thread: bool = False
) -> dict[int, Episode | EnvironmentFailure]:
    """Plays every episode to its end. `plays` is keyed by `Key.episode`. If one fails, the others still finish."""
    outcomes: dict[int, Episode | EnvironmentFailure] = {}
    ready: dict[int, Any] = dict.fromkeys(plays)  # with the answer that each is to be sent
    calls: dict[int, Future] = {}
    sampled: set[int] = set()
    while len(outcomes) < len(plays):
        requests = []
        for number, answer in sorted(ready.items()):
            try:
                need = plays[number].send(answer.result() if isinstance(answer, Future) else answer)
            except (StopIteration, EnvironmentFailure) as end:
                outcomes[number] = end.value if isinstance(end, StopIteration) else end
                if number in sampled:
                    sampler.release(number)
                continue
            if isinstance(need, Request):
                requests.append(need)
                sampled.add(number)
            else:
                calls[number] = run_here(need) if on_main_thread else in_background(need)
        if requests:
            sampler.submit(requests)

        ready = {}
        if len(outcomes) + len(calls) < len(plays):
            ready = {key.episode: completion for key, completion in sampler.step().items()}
        else:
            wait(calls.values(), return_when=FIRST_COMPLETED)
            wait(calls.values(), GRACE)
        ready |= {number: calls.pop(number) for number, call in list(calls.items()) if call.done()}
    return outcomes
