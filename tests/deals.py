"""What the tests of transactions share."""

from mishaps import together
from support import as_flags


def group(puppet, size, name="job", **settings):
    """Puppets that have all joined one group, each with `store` and its stream `s`."""
    ranks = [puppet() for _ in range(size)]
    for rank, member in enumerate(ranks):
        member.open(group=name, rank=rank, size=size, **settings)
    # A collective call, after which the servers know every member.
    together(ranks, "store.stream('roll call').resume()")
    return ranks


def serve(spawn, path, *flags, **settings):
    """A server's process, once it serves or stands by."""
    process = spawn(["millpond", "serve", path, "--memory=32M", *flags, *as_flags(settings)])
    process.wait_for_output("as process")
    return process
