"""Runs the programs of docs/recipes.md."""

import contextlib

from markdown import code_blocks

PAGE = "docs/recipes.md"


@contextlib.contextmanager
def recipe(server, *sections, blocks=slice(None)):
    """Runs the sections' code as one program, and gives its variables."""
    code = [block for section in sections for block in code_blocks(PAGE, "python", section)]
    program = "\n".join(code[blocks])
    assert program.count("Client(") == program.count('Client("127.0.0.1:50051")') == 1
    variables = {}
    try:
        exec(compile(program.replace("127.0.0.1:50051", server.target), PAGE, "exec"), variables)
        yield variables
    finally:
        if "client" in variables:
            variables["client"].close()
