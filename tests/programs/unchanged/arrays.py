"""NumPy's files: `write` saves them, and `read` loads and checks them."""

import sys

import numpy as np

field = np.arange(600_000.0).reshape(600, 1000)
if sys.argv[1] == "write":
    np.save("field.npy", field)
    np.save("transposed.npy", field.T)
    np.savez_compressed("both.npz", top=field[:10], left=field[:, :10])
    np.savetxt("corner.txt", field[:20, :20])
else:
    with np.load("both.npz") as both:
        loaded = [np.load("field.npy"), np.load("transposed.npy"), both["top"], both["left"]]
    loaded.append(np.loadtxt("corner.txt"))
    for got, saved in zip(loaded, [field, field.T, field[:10], field[:, :10], field[:20, :20]], strict=True):
        assert np.array_equal(got, saved)
        print(got.shape, got.sum())
