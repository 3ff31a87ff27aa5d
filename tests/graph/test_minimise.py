import pytest

from workbench.graph.minimise import minimise


@pytest.mark.parametrize("needed", [(), (0,), (99,), (49, 50), (3, 40, 97), tuple(range(100))])
def test_the_result_is_what_is_needed_and_the_last_selection_that_failed(needed):
    tried, failed = [], [tuple(range(100))]

    def fails(kept):
        tried.append(kept)
        if set(needed) <= set(kept):
            failed.append(kept)
        return failed[-1] is kept

    assert minimise(range(100), fails) == needed == failed[-1]
    assert len(tried) == len(set(tried))


def test_a_long_slice_is_thinned_out_only_by_a_guess():
    def fails(kept):
        return {3, 97} <= set(kept)

    assert minimise(range(100), fails, most=10) == tuple(range(3, 98))
    assert minimise(range(100), fails, lambda kept: (3, 50, 97), most=10) == (3, 97)
