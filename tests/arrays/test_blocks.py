import pytest

from opbench.arrays import blocks


def test_only_so_many_items_are_drawn_ahead():
    drawn = []
    ahead = [len(drawn) - 1 - item for item in blocks.read_ahead((drawn.append(n) or n for n in range(6)), lambda: 2)]
    assert ahead == [2, 2, 2, 2, 1, 0]


@pytest.mark.parametrize("threads", [1, 3])
def test_the_outermost_loop_with_several_blocks_reports_its_progress(threads):
    def total(count):
        return sum(blocks.ordered_map(abs, range(count)))

    seen = []
    with blocks.using_threads(threads), blocks.watched(lambda *figures: seen.append(figures)):
        assert list(blocks.ordered_map(total, range(6))) == [0, 0, 1, 3, 6, 10]
        assert list(blocks.ordered_map(total, [2])) == [1]
    assert seen == [*((done, 6) for done in range(6)), (0, 1), (0, 2), (1, 2)]
