import os

from tenure.actors.runtime.channel import Channel
from tenure.actors.runtime.descriptors import pipe, shared_memory


def test_a_message_carries_more_descriptors_than_the_kernel_takes_in_one_write():
    near, far = map(Channel, pipe())
    files = [shared_memory("test") for _ in range(260)]
    for size_bytes, each in enumerate(files):
        os.ftruncate(each.fileno(), size_bytes)
    assert near.send("before") and near.send(files) and near.send("after")
    before, received, after = far.receive_all()
    assert (before, after) == ("before", "after")
    assert [os.fstat(each.fileno()).st_size for each in received] == list(range(260))


def test_messages_keep_their_order_whether_or_not_they_share_a_pickle():
    near, far = map(Channel, pipe())
    near.queue_unchanging([1])
    near.queue_unchanging(shared_memory("test"))
    near.queue([2])
    near.queue_unchanging([3])
    assert near.backlog and near.flush() and not near.backlog
    first, file, *rest = far.receive_all()
    assert (first, rest) == ([1], [[2], [3]]) and os.fstat(file.fileno()).st_size == 0
