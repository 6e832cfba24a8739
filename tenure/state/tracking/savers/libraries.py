"""This module says which objects of other libraries are not state, and saves those that are costly.

The tracker reaches whatever a job holds. Much of that belongs to one process, as a connection does,
or only reports on the training, as a logger does. The tracker must not look into those: they change
all the time, often in other threads, and a restore would break them.
"""

import contextlib
import gc
import logging
import mmap
import os
import queue
import sqlite3
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any

from tenure.state.tracking.background import Patience
from tenure.state.tracking.saver import Fields, NotState, Recipe, Saver, Unsaveable
from tenure.state.tracking.savers.footprint import footprint, own_bytes
from tenure.state.tracking.savers.foreign import (
    CONSTANT,
    PICKLED,
    PickleSaver,
    attributes_of,
    table,
)


class HandleSaver(Saver):
    """Sees nothing in an object. If the loop has made it, `remake` gives the recipe for another."""

    def __init__(self, remake: Callable[[Any], Recipe] | None = None) -> None:
        self._remake = remake

    def recipe(self, value: Any) -> Recipe:
        if self._remake is None:
            raise NotState
        return self._remake(value)


def new_lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


def finished_thread() -> threading.Thread:
    """Stands in for a thread that the loop has started, and may yet join."""
    thread = threading.Thread()
    thread.start()
    thread.join()
    return thread


class FutureSaver(Saver):
    """Saves a future as its outcome, and waits for that if need be.

    A snapshot must not count a file as written, say, while a kill could still prevent that.
    """

    is_writable = False

    def recipe(self, value: Any) -> Recipe:
        if value.cancelled():
            raise NotState
        patience = None if value.done() else Patience()
        while patience and not futures.wait([value], 0.1).done:
            if not patience.goes_on():
                raise Unsaveable(
                    "is a future that has not finished within a minute",
                    "wait for it within the step",
                )
        error = value.exception()
        return finished_future, (None if error else value.result(), error)


def finished_future(result: Any, error: BaseException | None) -> Any:
    future: futures.Future[Any] = futures.Future()
    if error:
        future.set_exception(error)
    else:
        future.set_result(result)
    return future


class ProgressBarSaver(Saver):
    """Saves how far a bar of tqdm has got, and what it wraps, but not its clocks or its screen."""

    def read(self, value: Any) -> Fields:
        own = attributes_of(value)
        return {name: own.get(name) for name in ("iterable", "n", "total")}

    def write(self, value: Any, fields: Fields) -> None:
        vars(value).update(fields, last_print_n=fields["n"], initial=fields["n"])

    def recipe(self, value: Any) -> Recipe:
        names = ("desc", "disable", "leave", "total", "unit", "unit_scale", "mininterval")
        options = {name: vars(value)[name] for name in names if name in vars(value)}
        return new_progress_bar, (type(value), tuple(options.items()))


def new_progress_bar(kind: Any, options: tuple[tuple[str, Any], ...]) -> Any:
    return kind(**dict(options))


class QueueSaver(Saver):
    """Saves the items that wait in a queue, but not the locks and the threads that wait for it."""

    def read(self, value: Any) -> Fields:
        return {"queue": tuple(value.queue)}

    def write(self, value: Any, fields: Fields) -> None:
        with value.mutex:
            value.unfinished_tasks += len(fields["queue"]) - len(value.queue)
            value.queue.clear()
            value.queue.extend(fields["queue"])
            value.not_empty.notify_all()
            value.not_full.notify_all()

    def recipe(self, value: Any) -> Recipe:
        return new_queue, (type(value), value.maxsize)


def new_queue(kind: Any, maxsize: int) -> Any:
    value = kind.__new__(kind)
    queue.Queue.__init__(value, maxsize)
    return value


class TokenizerSaver(Saver):
    """Saves the settings of a Rust tokenizer, whose pickle has its whole vocabulary.

    transformers sets the padding and the truncation anew for each call.
    """

    def read(self, value: Any) -> Fields:
        flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
        added = tuple(
            (token.content, tuple((flag, getattr(token, flag)) for flag in flags))
            for _, token in sorted(value.get_added_tokens_decoder().items())
        )
        return {
            "added": added,
            "padding": tuple((value.padding or {}).items()),
            "truncation": tuple((value.truncation or {}).items()),
        }

    def write(self, value: Any, fields: Fields) -> None:
        from tokenizers import AddedToken

        known = set(self.read(value)["added"])
        added = [token for token in fields["added"] if token not in known]
        value.add_tokens([AddedToken(content, **dict(flags)) for content, flags in added])
        value.no_padding()
        value.no_truncation()
        if fields["padding"]:
            value.enable_padding(**dict(fields["padding"]))
        if fields["truncation"]:
            value.enable_truncation(**dict(fields["truncation"]))

    def recipe(self, value: Any) -> Recipe:
        return PICKLED.recipe(value)


class ImageSaver(PickleSaver):
    """Saves an image of PIL, without loading one that is still in its file."""

    def read(self, value: Any) -> Fields:
        return {} if attributes_of(value).get("tile") else super().read(value)


class MapSaver(Saver):
    """Saves the position in an `mmap`, and its contents unless they are those of a file."""

    def read(self, value: Any) -> Fields:
        if value.closed:
            return {}
        return {"position": value.tell(), "bytes": None if self._has_file(value) else value[:]}

    def write(self, value: Any, fields: Fields) -> None:
        if not fields:
            return value.close()  # type: ignore[no-any-return]
        value.seek(fields["position"])
        if fields["bytes"] is not None:
            value[:] = fields["bytes"]

    def recipe(self, value: Any) -> Recipe:
        if value.closed or self._has_file(value):
            raise NotState
        return mmap.mmap, (-1, len(value))

    def _has_file(self, value: Any) -> bool:
        try:
            value.size()
        except (OSError, ValueError):
            return False
        return True


class DatabaseSaver(Saver):
    """Saves an SQLite database that is in memory. One in a file is a file like any other."""

    def read(self, value: Any) -> Fields:
        try:
            return {} if self._file_of(value) else {"image": value.serialize()}
        except sqlite3.Error:  # It is closed, has no table yet, or belongs to another thread.
            return {}

    def write(self, value: Any, fields: Fields) -> None:
        if fields:
            value.commit()
            # A database that was deserialized does not serialize what is not yet committed.
            with contextlib.closing(sqlite3.connect(":memory:")) as saved:
                saved.deserialize(fields["image"])
                saved.backup(value)

    def recipe(self, value: Any) -> Recipe:
        try:
            return sqlite3.connect, (self._file_of(value) or ":memory:",)
        except sqlite3.Error:
            raise NotState from None

    def _file_of(self, value: Any) -> str:
        cursor = sqlite3.Cursor(value)  # This one has no row factory of the user's.
        return os.fsdecode(cursor.execute("pragma database_list").fetchall()[0][2])


_DATABASES = DatabaseSaver()


class CursorSaver(Saver):
    """Saves a cursor of SQLite as its connection, and refuses one that the loop is reading from."""

    is_writable = False

    def read(self, value: Any) -> Fields:
        # A cursor holds a statement only while that has more rows.
        held = [each for each in gc.get_referents(value) if type(each).__name__ == "Statement"]
        if held:  # This prepares a statement the first time, which changes the links of the others.
            _DATABASES.read(value.connection)
        query = footprint(own_bytes(held[0])) if held else None
        return {"connection": value.connection, "query": query}

    def recipe(self, value: Any) -> Recipe:
        if self.read(value)["query"]:
            raise Unsaveable("is a cursor with rows left to read", "take them with fetchall()")
        return sqlite3.Cursor, (value.connection,)


NOT_STATE = HandleSaver()

_PYTHON = """
    argparse.Action argparse._ActionsContainer asyncio. bdb.Bdb cProfile.Profile
    concurrent.futures._base.Executor ctypes.CDLL ctypes.LibraryLoader http. importlib.metadata.
    logging. logging.Formatter logging.Handler multiprocessing.connection.
    multiprocessing.managers. multiprocessing.pool. multiprocessing.process.BaseProcess
    multiprocessing.queues. multiprocessing.shared_memory. multiprocessing.synchronize. select.
    selectors. socketserver.BaseServer ssl. subprocess.Popen tempfile.TemporaryDirectory
    tracemalloc. weakref.finalize warnings. builtins.PyCapsule
    builtins.frame builtins.traceback _asyncio. _contextvars. _ctypes.CFuncPtr _frozen_importlib.
    _frozen_importlib_external. _lsprof.Profiler _multiprocessing.SemLock
    _socket.socket _thread._local __future__.
"""
_REPORTING = """
    absl.logging. aim. clearml. codecarbon. comet_ml. dvclive. line_profiler. loguru. matplotlib.
    mlflow. mpl_toolkits. neptune. opentelemetry. plotly. psutil. pyinstrument. pynvml. rich.
    rich.progress.ProgressColumn seaborn. sentry_sdk. structlog. swanlab. tensorboard.
    tensorboardX. torch.utils.tensorboard. trackio. visdom. wandb.
"""
_CLIENTS = """
    aiobotocore. aiohttp. anthropic. azure. boto3. botocore. filelock.
    fsspec.spec.AbstractFileSystem google.api_core. google.auth. google.cloud. grpc. httpcore.
    httpx. huggingface_hub.hf_api.HfApi openai. paramiko. psycopg. psycopg2. pymongo. redis.
    requests.sessions.Session sqlalchemy.engine. sqlalchemy.orm.session. urllib3. zmq.
"""
_FILE_READERS = """
    builtins.safe_open h5py. lmdb. builtins.Environment builtins.Transaction netCDF4.
    pyarrow._fs. pyarrow._parquet.ParquetReader safetensors. xarray.backends.locks.
"""
_TORCH = """
    torch._C.CompilationUnit torch._C.ConcreteModuleType
    torch._C.ScriptFunction torch._C.ScriptMethod torch._C._autograd. torch._C._distributed_c10d.
    torch._C._profiler. torch._dynamo. torch._functorch._aot_autograd. torch._guards.
    torch._inductor. torch._library. torch._subclasses.fake_tensor.FakeTensorMode
    torch.autograd.profiler. torch.autograd.profiler_util.
    torch.cuda.memory. torch.distributed._composable.contract.
    torch.distributed._composable_state._State torch.distributed.c10d_logger.
    torch.distributed.device_mesh. torch.distributed.distributed_c10d. torch.distributed.elastic.
    torch.distributed.fsdp._flat_param.FlatParamHandle
    torch.distributed.fsdp._fully_shard._fsdp_param.
    torch.distributed.fsdp._fully_shard._fsdp_param_group. torch.distributed.rpc.
    torch.fx.graph.Graph torch.fx.node.Node torch.library. torch.profiler.
    torch.utils.flop_counter. triton.
"""
_CONSTANTS = """
    datasets.features. datasets.info. datasets.table.Table inspect.Parameter inspect.Signature
    pandas.Index pandas.api.extensions.ExtensionDtype pandas.core.indexes.base.Index
    pyarrow.lib.Array pyarrow.lib.ChunkedArray pyarrow.lib.DataType pyarrow.lib.Field
    pyarrow.lib.RecordBatch pyarrow.lib.Scalar pyarrow.lib.Schema pyarrow.lib.Table pydantic_core.
    sentencepiece.SentencePieceProcessor tiktoken.core.Encoding tokenizers.AddedToken
    multiprocessing.context.BaseContext
    torch._ops.OpOverloadPacket torch._ops.OperatorBase types.GenericAlias types.UnionType
    typing.NewType typing.TypeVar typing.Union typing._Final xarray.backends.file_manager.
"""

SAVERS: dict[str, Saver] = {
    **table(NOT_STATE, _PYTHON + _REPORTING + _CLIENTS + _FILE_READERS + _TORCH),
    **table(CONSTANT, _CONSTANTS),
    # Reading a table of pandas fills caches in it, which its pickle leaves out.
    **table(PICKLED, "pandas.core.generic.NDFrame"),
    **table(
        HandleSaver(lambda value: (type(value), ())),
        "threading.Condition threading.Event _queue.SimpleQueue",
    ),
    "concurrent.futures.thread.ThreadPoolExecutor": HandleSaver(
        lambda value: (type(value), (value._max_workers,))
    ),
    "concurrent.futures._base.Future": FutureSaver(),
    "logging.Logger": HandleSaver(lambda value: (logging.getLogger, (value.name,))),
    "logging.LoggerAdapter": HandleSaver(PICKLED.recipe),
    "mmap.mmap": MapSaver(),
    "PIL.Image.Image": ImageSaver(),
    "queue.Queue": QueueSaver(),
    "sqlite3.Cursor": CursorSaver(),
    "sqlite3.Connection": _DATABASES,
    "threading.Barrier": HandleSaver(lambda value: (type(value), (value.parties,))),
    "threading.Semaphore": HandleSaver(
        lambda value: (type(value), (getattr(value, "_initial_value", value._value),))
    ),
    "threading.Thread": HandleSaver(lambda value: (finished_thread, ())),
    "tokenizers.Tokenizer": TokenizerSaver(),
    "tqdm.std.tqdm": ProgressBarSaver(),
    "_thread.RLock": HandleSaver(lambda value: (new_lock, (True,))),
    "_thread.lock": HandleSaver(lambda value: (new_lock, (False,))),
}
