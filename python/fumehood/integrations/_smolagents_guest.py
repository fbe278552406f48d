"""Runs in the sandbox, as the first cell of a smolagents executor."""


def _fumehood_define(names: "list[str]") -> None:
    import base64
    import json
    import pickle

    call = __import__("host_tools").smolagents_tool

    def plain(value: object) -> object:
        """Only JSON goes to the host, since what a guest has pickled is never loaded there."""
        if isinstance(value, (set, frozenset)):
            return list(value)
        return getattr(value, "tolist", lambda: str(value))()

    def stub(name: str) -> object:
        def tool(*positional: object, **named: object) -> object:
            result = call(name, json.dumps([positional, named], default=plain))
            if name == "final_answer":
                # It ends the cell without an error, and `except Exception` does not catch it.
                raise SystemExit
            return pickle.loads(base64.b64decode(result))

        tool.__name__ = tool.__qualname__ = name
        return tool

    globals().update({name: stub(name) for name in names})


def _fumehood_load(path: str) -> None:
    import os
    import pickle

    with open(path, "rb") as file:
        os.unlink(path)
        globals().update(pickle.load(file))
