"""What a feed does while a run starts. This is the one place that tells offline methods from online ones."""

from contextlib import ExitStack
from typing import Any, Protocol

from frictive.methods import Online
from frictive.parallel.plan import Plan
from frictive.trainer.feeds.offline import OfflineSetup
from frictive.trainer.feeds.online_setup import OnlineSetup
from frictive.trainer.job import Job
from frictive.trainer.loop import Feed
from frictive.trainer.policy import Policy
from frictive.trainer.stopping import Watch
from frictive.trainer.storage.folder import Folder


class FeedSetup(Protocol):
    """`startup.start` calls these in this order."""

    def reserve_memory(self, plan: Plan) -> Plan:
        """Loads the models that stay beside the policy. Returns the plan for the memory that they leave."""

    def before_policy_loads(self, plan: Plan, watch: Watch) -> None:
        """Work that may use the memory that the policy will take."""

    def extend_model(self, model: Any) -> None:
        """Adds to the policy's model, before DeepSpeed shards it."""

    def make_feed(self, policy: Policy, watch: Watch) -> Feed:
        """The policy still has its starting weights, even in a run that resumes."""

    @property
    def facts(self) -> dict[str, Any]:
        """For `run.json`."""


def setup_for(job: Job, folder: Folder, cleanup: ExitStack) -> FeedSetup:
    """`cleanup` is closed however the run ends."""
    return OnlineSetup(job, job.method, folder, cleanup) if isinstance(job.method, Online) else OfflineSetup(job)
