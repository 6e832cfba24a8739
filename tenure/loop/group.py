"""This module has a rank's device and process group, and the collectives that Tenure uses on it.

A lone rank has no process group. The methods that agree on something then return at once, so their
callers need no special case for it. A job's `Group` forms torch's default process group. A script
forms that itself, so its ranks have a `PrivateGroup`, which torch's own functions do not know of.
"""

import atexit
import contextlib
import datetime
import itertools
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch._C._distributed_c10d as c10d
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tenure.actors.hosts.protocol import StoreAddress
from tenure.actors.hosts.store import TIMEOUT, connect
from tenure.actors.phases import Clock, Phase
from tenure.actors.runtime.descriptors import Descriptor
from tenure.actors.runtime.heartbeat import Heartbeat
from tenure.data.packing import is_plain, tensor_over
from tenure.job.errors import JobError
from tenure.loop.capturing import guard_captures
from tenure.loop.lone import offer_group
from tenure.state.frozen import checksums
from tenure.state.objects import is_fsdp, persistent_buffers
from tenure.state.pieces import local

_BROADCAST_BYTES = 1 << 26
_TAG = 0x7E4E  # It keeps our messages between two ranks apart from the job's own.
_NONE, _DENSE, _SPARSE = range(3)  # The kinds of gradient that a parameter may have.


def _gradient_layout(parameter: torch.Tensor) -> int:
    if parameter.grad is None:
        return _NONE
    return _SPARSE if parameter.grad.is_sparse else _DENSE


def _leave_group() -> None:
    """Destroys the process group unless the job has, since only then does NCCL free its memory."""
    if dist.is_initialized():
        dist.destroy_process_group()


def _open_store(rendezvous: Descriptor | StoreAddress, ranks: int) -> c10d.Store:
    if isinstance(rendezvous, StoreAddress):
        return connect(rendezvous)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    # A store in nameless memory: there is no port to guard, and no file to leave behind.
    store = c10d.FileStore(f"/proc/self/fd/{rendezvous.fileno()}", ranks)
    store.set_timeout(TIMEOUT)
    return store


class Group:
    """A `Group` is one rank's membership of the ranks that train together.

    Making one forms torch's default process group, and so waits for the other ranks. They meet at
    the `rendezvous`: a shared memory on one host, or a `StoreAddress` in the store on several. It
    is None for a lone rank. The group also looks after the models that `run.parallel` has wrapped.

    A method that uses the process group is a collective: all ranks must call it, in one order.
    """

    def __init__(
        self,
        rank: int,
        ranks: int,
        cuda: bool,
        rendezvous: Descriptor | StoreAddress | None,
        heartbeat: Heartbeat,
        local_rank: int = 0,
        model_parallel: int = 1,
    ) -> None:
        self.rank = rank
        self.ranks = ranks
        self.model_parallel = model_parallel
        """How many consecutive ranks make one replica, with one model and the same samples."""
        self.replicas = ranks // model_parallel
        """How many copies of the model there are, each of which trains on other samples."""
        self.averaged: list[torch.nn.Module] = []
        """The models that `parallel` could not give to DDP, as they are split over ranks."""
        self._counterparts: Any = None
        """The process group of the ranks, one in each replica, with our piece of the model."""
        self._barriers = itertools.count()
        self._device = torch.device("cuda", local_rank) if cuda else torch.device("cpu")
        self.models: list[DistributedDataParallel] = []
        """The models under DDP."""
        self._sharing_buffers: list[DistributedDataParallel] = []
        """The models under DDP whose buffers are to be rank 0's."""
        self.rendezvous = rendezvous  # Holding it keeps the store's memory open.
        self._heartbeat = heartbeat
        self._form(cuda, local_rank)

    def _form(self, cuda: bool, local_rank: int) -> None:
        if cuda:
            torch.cuda.set_device(self.device)
            torch.cuda.init()
            guard_captures()
        if self.rendezvous is None:
            offer_group()
            return
        rank, ranks = self.rank, self.ranks
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank), WORLD_SIZE=str(ranks))
        self._heartbeat.begin(Clock.MEETING)
        store = self._store = _open_store(self.rendezvous, ranks)
        dist.init_process_group(
            "nccl" if cuda else "gloo", store=store, rank=rank, world_size=ranks, timeout=TIMEOUT
        )
        atexit.register(_leave_group)
        # Our own small agreements go through the CPU, so that they never wait for the GPU.
        self._control = dist.new_group(backend="gloo", timeout=TIMEOUT) if cuda else None
        # The job may destroy its process groups before the last snapshot, but this goes on working.
        self._links: Any = self._control or dist.group.WORLD
        self._heartbeat.rest()

    @property
    def device(self) -> torch.device:
        return self._device

    def parallel(self, model: torch.nn.Module, options: dict[str, Any]) -> torch.nn.Module:
        """Implements `Run.parallel`."""
        if self.replicas == 1 or any(map(is_fsdp, model.modules())):
            return model
        if self.replicas < self.ranks:
            return self._replicate(model, options)
        if options.get("static_graph"):
            raise JobError(
                "run.parallel cannot use static_graph, which rules out microbatches; leave it out"
            )
        # Without this DDP regroups its buckets after its first step, and a restart changes bits.
        defaults: dict[str, Any] = {"find_unused_parameters": True}
        # DDP refuses `device_ids` for a model that spans several devices.
        if self.device.type == "cuda" and all(p.device == self.device for p in model.parameters()):
            defaults["device_ids"] = [self.device.index]
        with self._meeting():
            wrapped = DistributedDataParallel(model, **(defaults | options))
        # DDP would share buffers in some forward passes and not others, which ranks with unequal
        # numbers of microbatches or evaluation groups do not agree on. We do it once per step.
        if wrapped.broadcast_buffers:
            self._sharing_buffers.append(wrapped)
        wrapped.broadcast_buffers = False
        self.models.append(wrapped)
        return wrapped

    def _replicate(self, model: torch.nn.Module, options: dict[str, Any]) -> torch.nn.Module:
        """Takes on a model that is split over a replica's ranks, and is averaged without DDP."""
        if options:
            raise JobError(
                "with model_parallel, run.parallel does not use DDP, and takes no options"
            )
        with self._meeting():
            self.share_among_replicas(model.parameters())
        self.averaged.append(model)
        return model

    def share_among_replicas(self, tensors: Iterable[torch.Tensor]) -> None:
        """Gives these tensors, in every replica, the values that they have in the first."""
        pieces = [local(each).detach() for each in tensors]
        if self.model_parallel == 1:
            return self.broadcast(pieces)
        for piece in pieces:
            dist.broadcast(piece, self.rank % self.model_parallel, self._process_group_for(piece))

    def _process_group_for(self, tensor: torch.Tensor) -> Any:
        """Returns the process group in which this tensor is shared. None is the default group."""
        if self.model_parallel == 1:
            return self._control if tensor.is_cpu else None
        if self._counterparts is None:
            members = [
                list(range(at, self.ranks, self.model_parallel))
                for at in range(self.model_parallel)
            ]
            groups = [dist.new_group(ranks, timeout=TIMEOUT) for ranks in members]
            self._counterparts = groups[self.rank % self.model_parallel]
        return self._counterparts

    @contextlib.contextmanager
    def _meeting(self) -> Iterator[None]:
        """Puts a time limit on a collective of the set-up. Within a step, the step's applies."""
        if self._heartbeat.phase != Phase.SETUP:
            yield
            return
        self._heartbeat.begin(Clock.MEETING)
        try:
            yield
        finally:
            self._heartbeat.rest()

    def begin_step(self) -> None:
        """Gives the models under DDP rank 0's buffers."""
        self.broadcast(
            buffer
            for model in self._sharing_buffers
            for prefix, module in model.module.named_modules()
            for name, buffer in persistent_buffers(module)
            if f"{prefix}.{name}".removeprefix(".") not in model.parameters_to_ignore
        )

    def parameters_agree(self) -> bool:
        """Returns whether the parameters under DDP have the same checksums on every rank."""
        parameters = [
            parameter.detach()
            for model in self.models
            for name, parameter in model.module.named_parameters()
            if name not in model.parameters_to_ignore and is_plain(parameter.detach())
        ]
        return len(set(self.gather(tuple(checksums(parameters))))) == 1

    def begin_pass(self) -> None:
        """Makes DDP forget any forward pass that had no backward pass."""
        for model in self.models:
            # A forward pass with no backward (a GAN's generator, in the other's pass) leaves DDP
            # armed, and it would then synchronise on the next pass's first microbatch.
            model.reducer._reset_state()

    def begin_microbatch(self, is_last: bool) -> None:
        """Has DDP average the gradients only if this microbatch is the pass's last."""
        self.synchronise_gradients(is_last)
        # DDP sets this flag again in a forward pass whose gradients it will average, which is how
        # `was_ddp_bypassed` can tell.
        for model in self.models:
            model.require_forward_param_sync = False

    def synchronise_gradients(self, wanted: bool) -> None:
        """Turns DDP's averaging on or off for the coming forward and backward passes."""
        for model in self.models:
            model.require_backward_grad_sync = wanted

    def was_ddp_bypassed(self) -> bool:
        """Returns whether the last microbatch went through no DDP wrapper, so none averaged it."""
        return bool(self.models) and not any(m.require_forward_param_sync for m in self.models)

    def average_gradients(self, parameters: list[torch.Tensor]) -> None:
        """Averages the parameters' gradients over the replicas, as DDP would have.

        The ranks first agree on which parameters have a gradient anywhere, and whether it is
        sparse. A parameter that no rank has a gradient for is left with none.
        """
        if not parameters:
            return
        own = [_gradient_layout(parameter) for parameter in parameters]
        layouts = torch.tensor(own, dtype=torch.int32, device="cpu")
        works = []
        dist.all_reduce(layouts, dist.ReduceOp.MAX, self._control)
        for parameter, layout in zip(parameters, layouts.tolist(), strict=True):
            if layout != _NONE:
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = gradient = gradient.to_dense() if gradient.is_sparse else gradient
                piece = local(gradient).detach().div_(self.replicas)
                works.append(
                    dist.all_reduce(piece, group=self._process_group_for(piece), async_op=True)
                )
        for work in works:
            work.wait()
        for parameter, layout in zip(parameters, layouts.tolist(), strict=True):
            if layout == _SPARSE and parameter.grad is not None:
                parameter.grad = parameter.grad.to_sparse(1)

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        """Gives these tensors, on every rank, the values that they have on rank 0."""
        if self.ranks == 1:
            return
        tensors, world = list(tensors), dist.distributed_c10d._get_default_group()
        # The ranks number their GPUs differently, but they meet them in the same order.
        for device in dict.fromkeys(tensor.device for tensor in tensors if not tensor.is_meta):
            process_group = (self._control or world) if device.type == "cpu" else world
            shared = [tensor for tensor in tensors if tensor.device == device]
            c10d._broadcast_coalesced(process_group, shared, _BROADCAST_BYTES, 0)

    def sum(self, value: float) -> float:
        """Returns the sum of all ranks' values."""
        if self.ranks == 1:
            return value
        total = torch.tensor([value], dtype=torch.float64, device="cpu")
        self._wait_for(self._links.allreduce([total]))
        return total.item()

    def exchange(self, numbers: list[int], idle: Callable[[float], None]) -> list[list[int]]:
        """Returns each rank's numbers. While it waits for them, it calls `idle(seconds)`.

        Unlike `gather` it does not block, so a rank can obey an order to halt during a long wait.
        """
        if self.ranks == 1:
            return [numbers]
        own = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        each = [torch.empty_like(own) for _ in range(self.ranks)]
        work, pause_s = self._links.allgather([each], [own]), 1e-4
        while not work.is_completed():
            idle(pause_s := min(1.5 * pause_s, 0.02))
        work.wait()
        return [tensor.tolist() for tensor in each]

    def share(self, data: torch.Tensor, source: int) -> None:
        """Fills a CPU tensor, on every rank, with what it holds on the rank `source`."""
        for piece in data.split(_BROADCAST_BYTES):
            self._wait_for(self._links.broadcast(piece, source))

    def announce(self, data: bytes) -> bytes:
        """Returns, on every rank, the bytes that rank 0 has passed."""
        size = torch.tensor([len(data)], device="cpu")
        self.share(size, 0)
        held = bytearray(data if self.rank == 0 else int(size))
        if held:
            self.share(torch.frombuffer(held, dtype=torch.uint8), 0)
        return bytes(held)

    def send(self, data: bytes, rank: int) -> None:
        """Sends bytes to one rank, which must call `receive`."""
        self.send_tensor(torch.tensor([len(data)], device="cpu"), rank)
        self.send_tensor(tensor_over(bytearray(data), torch.uint8, [len(data)]), rank)

    def receive(self, rank: int) -> bytes:
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        self.receive_tensor(size, rank)
        data = bytearray(int(size))
        self.receive_tensor(tensor_over(data, torch.uint8, [len(data)]), rank)
        return bytes(data)

    def send_tensor(self, data: torch.Tensor, rank: int) -> None:
        """Sends a flat CPU tensor to one rank, which must call `receive_tensor` with its like."""
        for piece in data.split(_BROADCAST_BYTES) if len(data) else ():
            self._wait_for(self._links.send([piece], rank, _TAG))

    def receive_tensor(self, into: torch.Tensor, rank: int) -> None:
        for piece in into.split(_BROADCAST_BYTES) if len(into) else ():
            self._wait_for(self._links.recv([piece], rank, _TAG))

    def _wait_for(self, work: Any) -> None:
        """Shows that the rank only waits, so that it is not blamed for a peer that hangs."""
        phase, self._heartbeat.phase = self._heartbeat.phase, Phase.WAITING
        try:
            work.wait()
        finally:
            self._heartbeat.phase = phase

    def arrive(self) -> Callable[[float], bool]:
        """Arrives at a barrier that the other ranks may never reach.

        Returns a function that waits up to so many seconds, and says whether all have arrived.
        The barrier is in the store, since a collective that times out spoils its process group.
        """
        if self.ranks == 1:
            return lambda patience_s: True
        key = f"arrived-{next(self._barriers)}"
        if self._store.add(key, 1) == self.ranks:
            self._store.set(f"all-{key}", "")

        def have_all_come(patience_s: float) -> bool:
            with contextlib.suppress(RuntimeError):
                self._store.wait([f"all-{key}"], datetime.timedelta(seconds=patience_s))
            return self._store.check([f"all-{key}"])

        return have_all_come

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's value, in the order of the ranks. The values must pickle."""
        if self.ranks == 1:
            return [value]
        data = bytearray(pickle.dumps(value))
        sizes = list(map(int, self._gather_tensors(torch.tensor([len(data)], device="cpu"))))
        padded = torch.frombuffer(data.ljust(max(sizes)), dtype=torch.uint8)
        # Pickle stops reading where the padding begins.
        return [pickle.loads(each.numpy().data) for each in self._gather_tensors(padded)]

    def _gather_tensors(self, own: torch.Tensor) -> list[torch.Tensor]:
        each = [torch.empty_like(own) for _ in range(self.ranks)]
        self._wait_for(self._links.allgather([each], [own]))
        return each


class PrivateGroup(Group):
    """The group of a script's ranks. It leaves the default group and the devices to the script."""

    def __init__(
        self,
        rank: int,
        ranks: int,
        rendezvous: Descriptor | StoreAddress | None,
        heartbeat: Heartbeat,
    ) -> None:
        super().__init__(rank, ranks, cuda=False, rendezvous=rendezvous, heartbeat=heartbeat)

    def _form(self, cuda: bool, local_rank: int) -> None:
        if self.rendezvous is None:
            self._store = c10d.HashStore()
            return
        self._heartbeat.begin(Clock.MEETING)
        self._store = _open_store(self.rendezvous, self.ranks)
        gloo: Any = c10d.ProcessGroupGloo
        self._links = gloo(self.store_for("links"), self.rank, self.ranks, TIMEOUT)
        self._heartbeat.rest()

    @property
    def device(self) -> torch.device:
        """The GPU that the script has made current, or the CPU while it has used none."""
        if torch.cuda.is_initialized():
            return torch.device("cuda", torch.cuda.current_device())
        return self._device

    def store_for(self, purpose: str) -> c10d.Store:
        """Returns a part of the ranks' store. No other attempt or standby shares its keys."""
        return c10d.PrefixStore(purpose, self._store)

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors if self.ranks > 1 else ():
            self._wait_for(self._links.broadcast(tensor, 0))
