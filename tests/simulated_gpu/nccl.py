"""NCCL's rules, on gloo's transport: a group that was not asked for as gloo takes only the device's tensors."""

import torch
from torch import distributed

from simulated_gpu import dry_run, events
from simulated_gpu.placement import Place, place_of

_host_groups = set()  # by name


def install():
    init_process_group, new_group = distributed.init_process_group, distributed.new_group

    def transport(backend):
        return "fake" if backend == "fake" or distributed.distributed_c10d._backend == "fake" else "gloo"

    def init_on_gloo(backend=None, *args, device_id=None, **kwargs):
        init_process_group(transport(backend), *args, **kwargs)

    def new_group_on_gloo(*args, backend=None, **kwargs):
        group = new_group(*args, backend=transport(backend), **kwargs)
        if backend == "gloo":
            _host_groups.add(group.group_name)
        return group

    distributed.init_process_group, distributed.new_group = init_on_gloo, new_group_on_gloo
    distributed.get_backend = distributed.get_backend_config = lambda group=None: "gloo" if _on_host(group) else "nccl"
    distributed.distributed_c10d._get_object_coll_device = lambda group=None: "cpu" if _on_host(group) else "cuda"


def collective(operator, args, kwargs, tensors):
    group = next(distributed.ProcessGroup.unbox(value) for value in args if isinstance(value, torch.ScriptObject))
    if not _on_host(group) and "barrier" not in operator.name():
        if Place.HOST in map(place_of, tensors):
            raise RuntimeError(f"No backend type associated with device type cpu ({operator} on an NCCL group)")
        events.emit("collective", operator.overloadpacket.__name__, {"tensors": tensors})
    if dry_run.active:
        return dry_run.collective(operator, args, kwargs)
    return operator(*args, **kwargs)


def _on_host(group):
    return getattr(group, "group_name", None) in _host_groups
