"""Prints PecanPy's seconds per step: GRAPH.npz P Q THREADS. Biased walks are timed on 500."""

import sys
import time

import numba
import numpy as np
import scipy.sparse
from numba_progress import ProgressBar
from pecanpy import pecanpy

matrix, (p, q, threads) = scipy.sparse.load_npz(sys.argv[1]), map(float, sys.argv[2:])
numba.set_num_threads(int(threads))
uniform = p == q == 1
graph = (pecanpy.FirstOrderUnweighted if uniform else pecanpy.SparseOTF)(p=p, q=q)
graph.indptr, graph.indices = matrix.indptr.astype(np.uint32), matrix.indices.astype(np.uint32)
graph.data = np.ones(matrix.nnz, np.float32)
step, has_neighbours = graph.get_move_forward(), graph.get_has_nbrs()
count = 25_000 if uniform else 500
starts = np.random.default_rng(0).integers(matrix.shape[0], size=count, dtype=np.uint32)
with ProgressBar(total=count, disable=True) as bar:
    for walks in (2, count):  # the first call compiles
        start = time.perf_counter()
        graph._random_walks(walks, 79, 0, starts[:walks], has_neighbours, step, bar)
print((time.perf_counter() - start) / (count * 79))
