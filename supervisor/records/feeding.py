"""Turns what the workers and the ledger report of the data into events of the run."""

from tenure.actors.ledger.protocol import DataChanged, LeftOut, Substituted
from tenure.job.cursor import Diverged, Replaying
from tenure.job.kinds import SourceKind
from tenure.supervisor.plan import count
from tenure.supervisor.records.journal import Journal

News = Substituted | LeftOut | Replaying | Diverged | DataChanged


class DataEvents:
    """Writes reports of substitutes, unused items, replayed lanes and changed data to the journal.

    It also remembers how far the replays have come, for the status.
    """

    def __init__(self, journal: Journal) -> None:
        self.kind = SourceKind.INDEXED
        """The kind of the training data, which decides how a sample is named."""
        self.replaying: dict[int, Replaying] = {}
        """The latest report of each lane that is being replayed."""
        self._journal = journal

    def hear(self, news: News) -> None:
        match news:
            case Substituted():
                self._on_substituted(news)
            case LeftOut(epoch, number, is_exact):
                items = count(number, "item") if is_exact else f"at least {count(number, 'item')}"
                message = f"epoch {epoch} left out {items}; drop_last=False would use them"
                # Only the first epoch's is printed, since every epoch's would be much the same.
                tell = self._journal.record if epoch else self._journal.say
                tell("left_out", message, epoch=epoch, count=number, exact=is_exact)
            case Replaying():
                self._on_replaying(news)
            case Diverged():
                self._on_diverged(news)
            case DataChanged(step):
                message = (
                    f"the samples after step {step} are loaded with the loop's changes to the data"
                )
                self._journal.record("data_changed", message, step=step)

    def replay_progress(self) -> tuple[int, int]:
        """Returns how many items the lanes being replayed have read, and how many they must."""
        each = self.replaying.values()
        return sum(lane.done for lane in each), sum(lane.total for lane in each)

    def _on_substituted(self, news: Substituted) -> None:
        sample, name = news.sample, news.sample.describe(self.kind)
        message = f"{name} failed ({sample.cause}); index {news.index} takes its place"
        fields = {"id": sample.id, "set": sample.source or None, "index": sample.index}
        fields |= {"substitute": news.index, "cause": sample.cause, "detail": sample.detail}
        self._journal.say("substituted", message, "yellow", **fields)

    def _on_replaying(self, news: Replaying) -> None:
        self.replaying[news.lane] = news
        if news.done == news.total:
            del self.replaying[news.lane]
        elif not news.done:
            message = (
                f"reading lane {news.lane} again from the epoch's start, up to position "
                f"{news.total:,}, since {news.reason}"
            )
            self._journal.record("replaying", message, lane=news.lane, position=news.total)

    def _on_diverged(self, news: Diverged) -> None:
        what = f"its first {news.position:,} items were not those that it gave before"
        if news.found < news.position:
            what = f"it ended after {news.found:,} items, and had {news.position:,} before"
        self._journal.warn(
            f"the run is no longer exact: when lane {news.lane} of the stream was read again in "
            f"epoch {news.epoch}, {what}. Some items may be repeated or missed. The stream's code "
            "or files have changed, or it depends on the clock or its process. Make it give "
            "the same items each time, or give it a state_dict and a load_state_dict",
            lane=news.lane,
        )
