"""A rollout's episodes, played over all ranks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from frictive import distributed
from frictive.data.example import Example
from frictive.errors import UserCodeError
from frictive.methods.online import Online
from frictive.rollout.episodes.episode import Episode
from frictive.rollout.episodes.playing import Play, Player, one_turn
from frictive.rollout.episodes.replies import ReplyReader
from frictive.rollout.episodes.scheduler import play_all
from frictive.rollout.episodes.session import EnvironmentFailure, Session
from frictive.rollout.rewards.group import Group
from frictive.rollout.sampling import Key, Request, Sampler, Sampling
from frictive.trainer.job import Job
from frictive.trainer.storage import digests


@contextmanager
def played(
    job: Job,
    method: Online,
    backend: AbstractContextManager[Sampler],
    sampling: Sampling,
    examples: list[Example],
    seeds: list[int],
) -> Iterator[list[Group]]:
    """A group for each example, on every rank. Within the block, the environments are as their episodes left them.

    A rank plays whole groups, the same ones that its reward functions then get.
    """
    environments = job.environments
    template = (environments and environments.response_template) or getattr(
        job.encoder.tokenizer, "response_template", None
    )
    reader = ReplyReader(job.encoder, sampling.stop_token_ids, template)
    size = method.group_size
    plays: dict[int, Play] = {}
    sessions: dict[int, Session] = {}
    with ExitStack() as stack:
        for group in range(distributed.rank(), len(examples), distributed.world_size()):
            example = examples[group]
            prompt = example.sequences["prompt"].tokens
            for index in range(size):
                number = group * size + index
                request = Request(Key(number), prompt, seeds[group], index, method.max_new_tokens)
                if environments:
                    sessions[number] = stack.enter_context(environments.of(example).session())
                    plays[number] = Player(method, environments, reader).play(example, request, sessions[number])
                else:
                    plays[number] = one_turn(example, request, reader)
        with backend as sampler:
            outcomes = play_all(plays, sampler, on_main_thread=method.tools_on_main_thread)
        for shard in distributed.all_gather(outcomes):
            outcomes |= shard

        groups = []
        for group, example in enumerate(examples):
            numbers = range(group * size, (group + 1) * size)
            own = [sessions[number].environment for number in numbers if number in sessions and method.environment]
            groups.append(Group(example, [_episode(outcomes[number], example) for number in numbers], own))
        yield groups


def _episode(outcome: Episode | EnvironmentFailure, example: Example) -> Episode:
    if isinstance(outcome, EnvironmentFailure):
        message = f"{outcome}, at {example.where}. Fix it, and run the same command again."
        raise UserCodeError(message, (digests.ENVIRONMENT,))
    return outcome
