import numpy as np
import pytest

from steelyard.kernels.arrays import find_in_hash_set, hash_rows, make_hash_set


def compute_reference_hashes(rows):
    hashes = np.zeros(len(rows), np.uint64)
    for column in rows.T:
        hashes = (hashes ^ np.where(np.isnan(column), np.nan, column + 0.0).view(np.uint64)) * 0x9E3779B97F4A7C15
        hashes ^= hashes >> 29
    return hashes


@pytest.mark.parametrize("row_count", [0, 1, 7, 511, 512, 513, 200_000])
def test_hashes_depend_on_the_values_alone(isa, rng, row_count):
    rows = rng.choice([*rng.normal(size=50), np.nan, -np.nan, np.inf, 0.0, -0.0], (row_count, 3)).astype(np.float32)
    expected = compute_reference_hashes(rows.astype(np.float64))
    for table in (rows, np.asfortranarray(rows, np.float64), list(rows.T)):
        for n_jobs in (1, 2, 7):
            np.testing.assert_array_equal(hash_rows(table, n_jobs), expected)


@pytest.mark.parametrize("member_count", [1, 2, 3, 1_000, 65_537])
def test_membership_matches_numpy(rng, member_count):
    hashes = rng.integers(2**64, size=2 * member_count + 600, dtype=np.uint64)
    members = rng.choice(hashes, member_count)
    for n_jobs in (1, 2, 7):
        actual = find_in_hash_set(hashes, make_hash_set(members), n_jobs)
        np.testing.assert_array_equal(actual, np.isin(hashes >> 32, members >> 32))


def test_an_empty_set_has_no_member():
    assert not find_in_hash_set(np.arange(3, dtype=np.uint64), np.empty(0, np.int32)).any()
