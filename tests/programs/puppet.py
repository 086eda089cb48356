"""Runs each line of its input, which is Python source as JSON, and prints the pickled outcome."""

import ast
import json
import os
import pickle
import signal
import sys

import mishaps
import support


def evaluate(source, names):
    """Run statements, and return the value of the last if it is an expression."""
    module = ast.parse(source)
    last = module.body.pop().value if isinstance(module.body[-1], ast.Expr) else ast.Constant(None)
    statements = compile(module, "<puppet>", "exec")
    expression = compile(ast.fix_missing_locations(ast.Expression(last)), "<puppet>", "eval")
    os.write(1, b"begun\n")
    exec(statements, names)
    return eval(expression, names)


def main():
    # A shell starts its background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    names = {**vars(support), **vars(mishaps)}
    for line in sys.stdin:
        try:
            outcome = pickle.dumps((evaluate(json.loads(line), names), None))
        except (Exception, KeyboardInterrupt) as error:
            outcome = pickle.dumps((None, error))
        os.write(1, f"outcome {outcome.hex()}\n".encode())


if __name__ == "__main__":
    main()
