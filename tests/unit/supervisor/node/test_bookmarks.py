"""Which of a lane's bookmarks is used, and which are kept."""

from tenure.job.cursor import Bookmark, Cursor, LaneMark
from tenure.supervisor.node.bookmarks import Bookmarks


def at(position, lane=0, epoch=0):
    return Bookmark(lane, epoch, position, position, f"state {lane} {epoch} {position}")


def holding(*each):
    bookmarks = Bookmarks()
    bookmarks.add(each)
    return bookmarks


def test_the_nearest_state_is_found_that_enough_items_can_vouch_for():
    bookmarks = holding(at(200), at(100), at(300))
    found = [bookmarks.find(at(position)) for position in (115, 116, 215, 216, 9000)]
    assert found == [None, at(100), at(100), at(200), at(300)]


def test_a_state_serves_only_its_own_lane_and_epoch():
    assert holding(at(10, lane=1), at(10), at(10, epoch=2)).find(at(100, epoch=1)) is None
    assert holding(at(10, lane=1)).find(at(100)) is None


def test_the_states_that_lead_to_a_cursor_come_back_from_plain_lists():
    cursor = Cursor(0, 0, (LaneMark(0, 150), LaneMark(1, 20), LaneMark(2, 90)))
    saved = holding(at(50), at(100), at(140), at(10, lane=1), at(60, lane=2)).leading_to(cursor)
    assert saved == [at(100), at(60, lane=2)]
    assert holding(*map(list, saved)).leading_to(cursor) == saved


def test_forgetting_keeps_the_state_that_a_cursor_needs_and_all_later_ones():
    bookmarks = holding(at(50), at(100), at(140), at(300), at(10, lane=1))
    bookmarks.forget_before(Cursor(0, 0, (LaneMark(0, 150), LaneMark(1, 20))))
    found = [bookmarks.find(at(position)) for position in (99, 150, 160, 400)]
    assert found == [None, at(100), at(140), at(300)]
    assert bookmarks.find(at(30, lane=1)) == at(10, lane=1)


def test_the_states_of_an_epoch_are_forgotten_once_it_has_ended():
    bookmarks, ended = holding(at(50), at(100)), Cursor(1, 9, (LaneMark(0, 150),))
    assert bookmarks.leading_to(ended) == []
    bookmarks.forget_before(ended)
    assert bookmarks.find(at(150)) is None
