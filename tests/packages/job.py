"""The main job. Each step builds on the last, so a wrong resume shows in the final values."""

import os
import signal

import numpy as np

import millpond

T = np.zeros(600)
with millpond.open("out") as store:
    heat, done = store.stream("heat", keep=3, drain="lazy"), -1
    if last := heat.resume():
        T[...], done = last["T"][...], last.number
    print("resumed", done, flush=True)
    for number in range(done + 1, 10):
        T = 2 * T + np.arange(600) + number
        with heat.write(number) as w:
            w.put("T", T)
        if number == 5:
            w.wait()
            print("killed after 5", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
print("finished")
