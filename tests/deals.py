"""What the tests of transactions share."""

from mishaps import KIB, content, together

# Defines `share` in a puppet.
IMPORTS = "from deals import share"


def share(writer, store, name="x", size=8 * KIB):
    """Put this rank's share of the step's `content`."""
    data = content(writer.number, size)
    start, stop = (len(data) * rank // store.size for rank in (store.rank, store.rank + 1))
    writer.put(name, data[start:stop], shape=len(data), start=start)


def group(puppet, size, name="job", **settings):
    """Puppets that have all joined one group, each with `store`, its stream `s`, and `share`."""
    ranks = [puppet() for _ in range(size)]
    for rank, member in enumerate(ranks):
        member.open(group=name, rank=rank, size=size, **settings)
    # A collective call, after which the servers know every member.
    together(ranks, f"{IMPORTS}; store.stream('roll call').resume()")
    return ranks


def serve(spawn, path, *flags, **settings):
    """A server's process, once it serves or stands by."""
    flags += tuple(f"--{name.replace('_', '-')}={value}" for name, value in settings.items())
    process = spawn(["millpond", "serve", path, "--memory=32M", *flags])
    process.wait_for_output("as process")
    return process
