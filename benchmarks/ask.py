"""This script times an actor's `ask` beside a bare `multiprocessing.Pipe` with the same message.

It prints the median microseconds of a round trip for each.
"""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import attrs

import tenure


@attrs.frozen
class Ping:
    number: int


class Echo(tenure.Actor):
    accepts = (Ping,)

    def receive(self, message: Ping) -> int:
        return message.number


def echo(connection: Connection) -> None:
    while message := connection.recv():
        connection.send(message.number)


def round_trip_us(ask: Callable[[Ping], object]) -> float:
    started_s = time.perf_counter()
    for number in range(2000):
        ask(Ping(number))
    return (time.perf_counter() - started_s) / 2000 * 1e6


if __name__ == "__main__":
    near, far = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=echo, args=(far,)).start()

    def bare(message: Ping) -> object:
        near.send(message)
        return near.recv()

    with tenure.Supervisor([tenure.ActorSpec("echo", Echo)]) as supervisor:
        pairs = [(round_trip_us(supervisor.ref("echo").ask), round_trip_us(bare)) for _ in range(9)]
    near.send(None)
    print("result", *map(statistics.median, zip(*pairs, strict=True)))
