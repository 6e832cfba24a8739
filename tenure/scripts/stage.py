"""This module declares the `Stage`, which is all that a running script sees of its supervisor.

The engine (see `course`) finds the script's steps, and makes these calls:

    stage.restore()                  # The set-up is over.
    stage.enter()                    # The script stands where the snapshot left it.
    stage.begin_step()
    stage.end_step(ends_loop=False)  # At a boundary. `begin_step` follows at once.
    ...
    stage.end_step(ends_loop=True)   # If another training loop follows, so does `begin_step`.

A process that has a snapshot calls `restore` at the training loop's first line. One that has none
cannot know which loop trains, so it makes the first three calls at the first update.

State can be captured only at a boundary. So a snapshot may be taken in `end_step`, and in the
`begin_step` that follows it at once. Step 0 has none, and a run that fails in its first step begins
again.
"""

import re
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from tenure.state.kept import Kept
from tenure.state.shards import Shards


class Stage(Protocol):
    """Restores one rank of a script, commits its steps and carries its reports."""

    @property
    def kept(self) -> Kept:
        """The rank's state. It has the snapshot open, unless this process is still a standby."""

    @property
    def rank(self) -> int: ...

    @property
    def ranks(self) -> int: ...

    @property
    def first_ranks(self) -> int:
        """How many ranks the run had when this was first asked for."""

    @property
    def began_s(self) -> float:
        """The time at which this was first asked for in the run."""

    @property
    def run_id(self) -> str: ...

    @property
    def rewinds(self) -> int:
        """How often the run has been rewound."""

    @property
    def is_fork(self) -> bool:
        """Whether the run was forked from another, whose trackers' runs it must leave alone."""

    @property
    def is_private(self) -> bool:
        """Whether Tenure runs the script on its own account, so that it should publish nothing."""

    def pin(self, key: str, choose: Callable[[], Any]) -> Any:
        """Returns the run's value for a key. The first process to ask chooses it, as plain JSON."""

    def require_ranks(self, count: int) -> NoReturn:
        """Starts the script again from its first line, on so many ranks. It is no failure."""

    @property
    def step(self) -> int:
        """The last step that has been committed."""

    @property
    def highest_step(self) -> int:
        """The highest step that any process has committed. Steps up to it are replays."""

    @property
    def is_standing_by(self) -> bool:
        """Whether this process is a standby that has not taken over."""

    @property
    def first_loop(self) -> str:
        """What a rank of the run has last passed to `enter` or to `start_again`."""

    def agree_to_rehearse(self) -> bool:
        """Decides with the other standbys whether all rehearse a step. It is a collective."""

    def await_takeover(self, where: str) -> None:
        """Makes a standby wait until it takes over. `where` is empty after a rehearsal."""

    def abandon_standby(self, error: BaseException) -> NoReturn:
        """Ends a standby's process at once because of this error."""

    def restore(self) -> None:
        """Ends the set-up, and calls `kept.restore`. The engine has called `kept.watch`."""

    def enter(self, first_loop: str) -> None:
        """Announces that this rank trains. The text names the script's first training loop."""

    def begin_step(self) -> None:
        """Waits until the next step may begin, and starts its clock."""

    def end_step(self, *, ends_loop: bool, has_update: bool = True) -> None:
        """Commits the step. With `ends_loop` it also takes a snapshot, and waits until that counts.

        If the run is to halt here, it does not return, and none of the script's handlers run.
        A loop that is left with no update since its last boundary counts no further step.
        """

    def start_again(self, first_loop: str) -> NoReturn:
        """Restarts all ranks with this as their `first_loop`. It is no failure."""

    def newest_snapshot(self) -> Shards:
        """Returns the snapshot that the last training loop has ended with. It is a collective."""

    def log(self, name: str, value: Any) -> None:
        """Adds a number, or a tensor with one element, to the metrics of the present step."""

    def check_loss(self, loss: Any) -> None:
        """Holds a backward pass's loss against `loss_limit`, and a replay's against the past."""

    def expect_steps(self, total: int) -> None:
        """Tells the displays at which step the run is likely to end."""

    def warn(self, text: str) -> None:
        """Warns the user, once for each text."""

    def refuse(self, reason: str) -> NoReturn:
        """Ends the run with this reason. The script cannot catch that, and is not tried again."""


def renamed_for(stage: Stage, name: str) -> str:
    """Turns the name `RUN_ID-RANK-N` of a tracker's run into this run's. Others stay as they are.

    A snapshot has another run's ID in such names if it has come from that run, as a fork's does.
    """
    return re.sub(r"^[0-9a-f]{12}(?=-\d+-\d+$)", stage.run_id, name)
