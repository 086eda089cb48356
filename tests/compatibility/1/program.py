"""Written against the first interface. Never change it."""

import numpy as np

import millpond

with millpond.open("out") as store:
    heat, atoms = store.stream("heat"), store.table("atoms")
    assert heat.resume().number == 2 and heat.steps() == [1, 2]
    for n in (1, 2):
        step = heat[n]
        assert step["T"][2, 1:3].tolist() == [100 * n + 9, 100 * n + 10] and step["T"].dims == ("y", "x")
        assert step["mesh/mask"][...].tolist() == [-1, n, -1] and step.attrs["time"] == n / 2
        assert atoms.get(n) == np.float64(10 * n).tobytes()
        with store.file(f"restart.{n}") as f:
            assert f.read() == b"version %d" % n
    assert [key for _, key, _ in atoms.index("mass").scan(15.0, 25.0)] == [2]
    with store.transaction() as tx:
        tx.write(heat, 3).put("T", heat[2]["T"][...] + 100)
