"""Two supervised actors, with no training in sight: python examples/plain_actors.py"""

import os
import signal

import attrs

import tenure


@attrs.frozen
class Count:
    word: str


@attrs.frozen
class Read:
    text: str


class Tally(tenure.Actor):
    accepts = (Count,)

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}

    def receive(self, message: Count) -> int:
        self.counts[message.word] = self.counts.get(message.word, 0) + 1
        return self.counts[message.word]


class Reader(tenure.Actor):
    accepts = (Read,)

    def receive(self, message: Read) -> dict[str, int]:
        if not message.text:
            os.kill(os.getpid(), signal.SIGKILL)
        return {word: self.ref("tally").ask(Count(word)) for word in message.text.split()}


if __name__ == "__main__":
    actors = [tenure.ActorSpec("tally", Tally), tenure.ActorSpec("reader", Reader)]
    with tenure.Supervisor(actors, strategy="rest_for_one") as supervisor:
        reader = supervisor.ref("reader")
        print(reader.ask(Read("to be or not")))
        try:
            reader.ask(Read(""))
        except tenure.ActorDied as error:
            print(error)
        print(reader.ask(Read("to be")))  # A new reader, and the same tally.
