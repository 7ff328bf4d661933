import numpy as np
from numpy.typing import NDArray

from steelyard.kernels.arrays import Columns

def hash_rows(rows: Columns, n_threads: int, /) -> NDArray[np.uint64]: ...
def find_hashes(
    hashes: NDArray[np.uint64], sorted_hashes: NDArray[np.int32], n_threads: int, /
) -> NDArray[np.bool_]: ...
