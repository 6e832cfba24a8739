"""This program supervises two actors that have nothing to do with training.

    python examples/plain_actors.py

A reader splits texts into words, and a tally counts them. The reader is killed on purpose. Under
`rest_for_one` only it restarts, since the tally comes before it, so the counts survive.
"""

import os
import signal

import attrs

import tenure


@attrs.frozen
class Count:
    """The reader asks the tally to count this word. The answer is the word's count so far."""

    word: str


@attrs.frozen
class Read:
    """The program asks the reader to read this text. The answer has each word's count."""

    text: str


class Tally(tenure.Actor):
    """The `Tally` holds the counts, which are the state that is worth keeping."""

    accepts = (Count,)

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}

    def receive(self, message: Count) -> int:
        self.counts[message.word] = self.counts.get(message.word, 0) + 1
        return self.counts[message.word]


class Reader(tenure.Actor):
    """The `Reader` does the risky work, and holds no state. An empty text kills it."""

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
        print(reader.ask(Read("to be")))  # This reaches a new reader, and the same tally.
