"""This module has `user_files`, which puts the right layers under the user's code at each moment.

| The code that runs | Its layers, from the top |
| --- | --- |
| A set-up, before the run has entered its loop | `SetUpDisk` |
| A later set-up | `SetUpDisk`, and a `Scratch` for just the files that the run has written |
| A standby, or a rewind's replay | `SetUpDisk` while it sets up, and a `Scratch` for everything |
| The loop, and what follows it | `JournalDisk` |

Under `tenure check`, `replay` and `samples` one more `Scratch` lies below all of those.
In a fork, a `ForkDisk` is the lowest layer of all.

When a set-up ends, or a standby takes over, its scratch folder is *settled*. What it holds is
written to the disk below, unless the run has its own version, and its open files are pointed at the
real ones. Those have been cut back to the snapshot by then, so the loop goes on at their end.
"""

import contextlib
import functools
import mmap
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tenure.files import native
from tenure.files.answers import DATA, IMPORT, AnswerFile, rank_stage, signature
from tenure.files.clock import SetUpClock
from tenure.files.disk import REPLACING, Disk, Layer, is_within, size_of
from tenure.files.fork_disk import ForkDisk
from tenure.files.interception import Interception, interception
from tenure.files.journal import JournalDisk, Order
from tenure.files.open_files import open_files
from tenure.files.records import FileRecords
from tenure.files.rules import FileRules, new_key
from tenure.files.scratch import Scratch
from tenure.files.setting_up import SetUpDisk
from tenure.files.strays import LOST, move_aside
from tenure.files.written import Trait, WrittenPaths

_FOLDERS_STORED_AT_ONCE = 8
_MOST_LOGS = 64
_LARGEST_COPIED_DATABASE_BYTES = 64 << 20  # A larger one is taken for a dataset.


class _SetUpStage:
    """One stage of the set-up, with its view of the disk and of the clock."""

    def __init__(
        self,
        name: str,
        fallbacks: tuple[str, ...],
        rules: FileRules,
        written: WrittenPaths,
        base: Disk,
    ) -> None:
        records = FileRecords.of(rules)
        self.file = AnswerFile(records, name, rules.code_key)
        self.disk = SetUpDisk(base, self.file.read(base, written, fallbacks), written, records)
        self.clock = SetUpClock(self.disk.answers.times_ns)
        self.is_over = False
        self._base = base
        self._written = written
        self._began_ns = time.time_ns()
        entered = signature(Disk(), str(records.entered))
        self._entered_ns = entered[1] if entered else None
        self.follows_steps = rules.is_continued or entered is not None
        """Whether the loop may have written anything yet."""
        # A run that has come without its records may have written any file, and a complete one is
        # imported only to find out that it is complete.
        is_complete = name in (IMPORT, DATA) and records.finished.exists()
        self._guards_all = is_complete or (rules.is_continued and entered is None)
        self.guards_writing = functools.cache(self._must_not_be_written)

    def guards_removal(self, path: str) -> bool:
        """Whether the run may have written the file, be it through code that we do not see."""
        if self.guards_writing(path):
            return True
        if path in self.disk.made or self.disk.answers.is_as_left(path, self._base):
            return False
        _, time_ns = signature(self._base, path) or (0, 0)
        return self._entered_ns is not None and self._entered_ns <= time_ns < self._began_ns

    def _must_not_be_written(self, path: str) -> bool:
        answers, written = self.disk.answers, self._written
        # The set-up has read such a file from its copy, and would write that over the user's edit.
        is_rewritten = path in answers.copies and path in answers.left
        is_edited = is_rewritten and not answers.is_as_left(path, self._base)
        is_the_runs = written.has(Trait.OWN, path) or written.is_saved(path)
        return (self._guards_all or is_the_runs or is_edited) and self._base.exists(path)


class _ChildDisk(Layer):
    """The disk of a process that the set-up has forked, such as a pool that saves checkpoints.

    It shares the set-up's layers until those are settled, and then writes to the disk below them.
    """

    def __init__(self, provisional: Disk, base: Disk, is_settled: mmap.mmap) -> None:
        self._provisional, self._base, self._is_settled = provisional, base, is_settled

    @property
    def lower(self) -> Disk:  # type: ignore[override]
        return self._base if self._is_settled[0] else self._provisional


class UserFiles:
    """Follows one process through its life. A process has one, which its forks inherit."""

    def __init__(self) -> None:
        self._rules = FileRules()
        self._base = Disk()
        """What lies below the layers that come and go."""
        self._fork_disk: ForkDisk | None = None
        self._is_private = False
        """Whether the base is a scratch folder, which it then stays."""
        self._scratch: Scratch | None = None
        self._contents: dict[str, int | None] | None = None
        """What the scratch folder held before a rehearsal began to add to it."""
        self._stage: _SetUpStage | None = None
        self._journal: JournalDisk | None = None
        self._await_takeover: Callable[[str], None] | None = None
        self._is_standby = self._is_replay = False
        self._set_up_files: set[str] = set()
        self._checksums: dict[str, str] = {}
        """Those of the files that any stage has read, in this process or in its template."""
        self._rank, self._ranks = 0, 1
        self._is_settled: mmap.mmap | None = None
        """A byte that this process shares with those that its set-up has forked."""
        os.register_at_fork(before=self._before_fork, after_in_child=self._in_fork)

    def prepare(self) -> None:
        """Replaces the functions that open files. That should come before any library's import."""
        native.install(self._place_database)

    def follow(self, rules: FileRules) -> None:
        """Begins to guard the files of a run, or goes on with that in a fork."""
        self._rules = rules
        if not rules.directory:
            return
        self.prepare()
        Interception.exempt_libraries(rules.directory)
        self._records = FileRecords.of(rules)
        self._written = WrittenPaths(self._records)
        if rules.fork and not self._is_private:
            self._base = self._fork_disk = ForkDisk(rules.directory, rules.fork)
        if rules.scratch and not self._is_private:

            def guards(path: str) -> bool:  # The run folder of `tenure check` is a scratch folder.
                return rules.is_past or not is_within(path, rules.directory)

            self._base = Scratch(self._base, rules.scratch, guards, guards)
            self._is_private = True
        self._use_layers()

    @contextlib.contextmanager
    def setting_up(self, rules: FileRules, name: str) -> Iterator[dict[str, str]]:
        """Runs the block as the stage `IMPORT` or `DATA`, unless `end_stage` ends that earlier.

        It yields a dict that gets the checksum of each file that the stage reads.
        """
        if not self._is_standby and not self._is_replay:
            self.follow(rules)
        stage = self._begin_stage(name, ())
        try:
            yield stage.disk.checksums if stage else {}
        except BaseException:
            if stage:
                stage.clock.stop()
                self._stage = None
                self._use_layers()
            raise
        self.end_stage()

    def end_stage(self) -> dict[str, str]:
        """Ends the present stage, if any, and returns the checksums of the files read so far."""
        if (stage := self._stage) is None:
            return {}
        self._close_answers(stage)
        if not self._is_standby and not self._is_replay:
            self._settle(stage)
            if self._is_settled:
                self._is_settled[0], self._is_settled = 1, None
            if not self._rules.is_past:
                files = stage.disk.files - set(map(self._base.path_of, open_files.lengths()))
                left = [path for path in sorted(files) if not stage.guards_writing(path)]
                stage.disk.store(stage.file, left, self._base)
        self._set_up_files.update(sorted(stage.disk.files)[:_MOST_LOGS])
        self._checksums |= stage.disk.checksums
        self._stage = None
        self._use_layers()
        return self._checksums

    def stand_by(self) -> None:
        """Sends all writes to a scratch folder of this process's own, until `take_over`."""
        if self._rules.directory:
            self._is_standby = True
            self._open_scratch(Scratch(self._base, self._own_scratch_folder()))

    def wait_through(self, await_takeover: Callable[[str], None]) -> None:
        """Names the function that makes a standby wait before what it cannot do ahead."""
        self._await_takeover = await_takeover

    def replay(self) -> None:
        """Sends all writes to the scratch folder that the ranks of a rewind's replay share."""
        if self._rules.directory and not self._rules.is_past:
            self._is_replay = True
            self._open_scratch(Scratch(self._base, str(self._records.replay_scratch)))

    def begin_train(self, rank: int, ranks: int) -> None:
        """Begins the stage in which a rank runs `train` up to its loop."""
        self._rank, self._ranks = rank, ranks
        self._begin_stage(rank_stage(rank), (rank_stage(0),))

    def show_own_files(self) -> None:
        """Lets a set-up that knows where the run continues see what the loop has written."""
        if self._stage:
            self._stage.disk.shows_own_files = True

    def begin_rehearsal(self) -> None:
        """Ends a standby's set-up. What it writes from here until the takeover is dropped."""
        if self._stage and self._scratch:
            self._close_answers(self._stage)
            self._contents = self._scratch.contents()
            self._use_layers()

    def take_over(self, *, is_replay: bool) -> None:
        """Makes a standby go on like a consumer that has got as far as it has."""
        self._is_standby = False
        if (stage := self._stage) is None:
            return
        self._written.reload()
        stage.guards_writing.cache_clear()
        self._settle(stage)
        if is_replay:
            self.replay()
        elif not stage.is_over:
            self._guard_the_runs_files(stage)
        self._use_layers()

    def enter(self, position: Order) -> dict[str, str]:
        """Ends a rank's set-up, and returns the checksums of the files that it read."""
        if self._stage is None:
            open_files.find_writers()
            return {}
        checksums = self.end_stage()
        mapped = open_files.end_set_up()
        if not self._is_replay and not self._rules.is_past:
            records, written = self._records, self._written
            if not records.entered.exists():
                records.write(records.entered, True)
            with contextlib.suppress(OSError):
                records.finished.unlink()
            for place in mapped:
                written.add(Trait.OWN, self._base.path_of(place))
            for path in filter(self._base.exists, self._set_up_files):
                written.add(Trait.ROUTINE, self._base.find(path))
            self._journal = JournalDisk(self._base, records, written, self._rank, self._ranks)
            self._use_layers()
            self.commit(position)
        return checksums

    def commit(self, position: Order) -> None:
        """Notes that all which has been written belongs to the steps up to this position."""
        open_files.flush()  # A step that is committed may never be run again.
        if self._journal:
            self._journal.mark(position)

    @contextlib.contextmanager
    def saving(self, path: Path) -> Iterator[Path]:
        """Yields the place at which `run.save` is to write a checkpoint."""
        if (disk := Interception.disk) is not None:
            if not (self._is_standby or self._is_replay or self._rules.is_past):
                self._written.add(Trait.SAVED, str(path))
            path = Path(disk.write(str(path), REPLACING))
        with interception.paused():
            yield path

    def always_cut(self, path: str) -> None:
        """Notes that a file is a log, even if only lost steps should ever append to it."""
        if self._journal:
            self._written.add(Trait.ROUTINE, self._base.find(path))

    def is_stray(self, path: str) -> bool:
        """Says whether the file at this path was made by a lost step, and has not changed since."""
        return self._journal is not None and self._journal.is_stray(path)

    def close(self, *, is_complete: bool) -> None:
        """Notes that the rank has left its loop in good order, and will write no more."""
        if self._journal:
            self._journal.close()
            if is_complete:
                self._records.write(self._records.finished, True)

    def _before_fork(self) -> None:
        if self._stage and not self._is_settled:
            self._is_settled = mmap.mmap(-1, 1)

    def _in_fork(self) -> None:
        if self._stage and self._is_settled and Interception.disk:
            self._stage.clock.stop()
            self._stage = None
            Interception.use(_ChildDisk(Interception.disk, self._base, self._is_settled))

    def _begin_stage(self, name: str, fallbacks: tuple[str, ...]) -> _SetUpStage | None:
        if not self._rules.directory:
            return None
        stage = self._stage = _SetUpStage(name, fallbacks, self._rules, self._written, self._base)
        if not (self._is_standby or self._is_replay or self._rules.is_past):
            self._guard_the_runs_files(stage)
            if name != DATA:  # Other workers may be building the same datasets at this moment.
                stage.disk.on_folder = functools.partial(self._store_folders, stage)
        self._use_layers()
        stage.clock.start()
        return stage

    def _store_folders(self, stage: _SetUpStage) -> None:
        if len(stage.disk.answers.folders) <= _FOLDERS_STORED_AT_ONCE:
            stage.disk.store_folders(stage.file)

    def _guard_the_runs_files(self, stage: _SetUpStage) -> None:
        if stage.follows_steps:
            folder = self._own_scratch_folder()
            self._open_scratch(
                Scratch(self._base, folder, stage.guards_writing, stage.guards_removal)
            )

    def _own_scratch_folder(self) -> str:
        with contextlib.suppress(OSError):
            self._records.make_folder()
        return str(self._records.scratch / f"{os.getpid()}-{new_key()}")

    def _open_scratch(self, scratch: Scratch) -> None:
        self._scratch = scratch
        open_files.divert(scratch)
        self._use_layers()

    def _close_answers(self, stage: _SetUpStage) -> None:
        if not stage.is_over:
            stage.is_over = True
            stage.clock.stop()
            Interception.exempt_libraries(self._rules.directory)  # It may have named their caches.
            open_files.find_writers()
            open_files.flush()
            stage.disk.end(set(map(stage.disk.path_of, open_files.lengths())))

    def _settle(self, stage: _SetUpStage) -> None:
        scratch, self._scratch = self._scratch, None
        contents, self._contents = self._contents, None
        if scratch and os.path.isdir(scratch.folder):
            open_files.flush()
            scratch.apply(
                scratch.contents() if contents is None else contents, stage.guards_writing
            )
            open_files.bring_back(scratch, self._base)
            if scratch.holds(here := os.getcwd()):
                os.chdir(self._base.find(scratch.path_of(here)))
            scratch.discard()

    def _use_layers(self) -> None:
        below, stage = self._scratch or self._base, self._stage
        if stage:
            stage.disk.lower = below
        if stage and not stage.is_over:
            Interception.use(stage.disk)
        elif self._journal:
            Interception.use(self._journal, sees_reads=isinstance(below, Scratch))
        else:
            Interception.use(below if isinstance(below, Scratch) else None)

    def _place_database(self, disk: Disk, path: str, flags: int) -> str:
        """Returns where to write a database, which cannot be moved to the real file later."""
        is_large = (size_of(path) or 0) > _LARGEST_COPIED_DATABASE_BYTES
        is_input = self._fork_disk is None or self._fork_disk.is_input(path)
        if is_large and is_input and not flags & os.O_TRUNC:
            return path
        if self._is_standby and self._await_takeover:
            self._await_takeover(f"open on the database {os.path.basename(path)}")
        if self._scratch is None or self._is_replay:
            return disk.write(path, flags)
        place = self._base.write(path, flags & ~os.O_TRUNC)
        if flags & os.O_TRUNC or not disk.exists(path):  # The set-up begins it anew.
            move_aside(place, self._rules.directory, Path(self._rules.directory, LOST))
        return place


user_files = UserFiles()
