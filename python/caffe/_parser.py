"""The flags of a command in Python, with the help and the messages of tools/flags.h."""

import argparse
import difflib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NoReturn

from ._caffe import Error


def suggestion(word: str, known: Iterable[str], otherwise: str) -> str:
    nearest = difflib.get_close_matches(word, list(known), 1, cutoff=0.7)
    return f'; did you mean "{nearest[0]}"?' if nearest else f"; {otherwise}"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def comma_list(text: str) -> list[str]:
    return [word for word in text.split(",") if word]


def _form(action: argparse.Action) -> str:
    """Such as --model=FILE, --gray or FILE..."""
    kinds: dict[object, str] = {int: "N", float: "NUMBER", Path: "FILE"}
    value = str(action.metavar or action.dest.upper())
    if action.option_strings:
        value = value if action.metavar else kinds.get(action.type, value)
        return action.option_strings[-1] + ("" if action.nargs == 0 else f"={value}")
    forms: dict[object, str] = {"?": f"[{value}]", "*": f"[{value}...]", "+": f"{value}..."}
    return forms.get(action.nargs, value)


def _table(title: str, actions: Sequence[argparse.Action]) -> str:
    width = max((len(_form(action)) for action in actions), default=0)
    rows = (f"  {_form(action):{width}}  {action.help or ''}".rstrip() for action in actions)
    return f"\n{title}:\n" + "".join(f"{row}\n" for row in rows) if actions else ""


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str) -> None:
        super().__init__(f"caffe {command}", description=description, allow_abbrev=False)
        self._help = f"`caffe help {command}`"

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        # A mistyped flag comes first, since it is often why a required one is missing.
        known = [name for action in self._actions for name in action.option_strings]
        for word in words[: [*words, "--"].index("--")]:
            if word.startswith("--") and (flag := word.partition("=")[0]) not in known:
                advice = suggestion(flag, known, f"{self._help} lists them")
                raise Error(f"there is no flag {flag}{advice}")
        return self.parse_args(words)

    def error(self, message: str) -> NoReturn:
        raise Error(f"{message}; see {self._help}")

    def format_help(self) -> str:
        shown = [
            one for one in self._actions if one.dest != "help" and one.help != argparse.SUPPRESS
        ]
        flags = [action for action in shown if action.option_strings]
        others = [action for action in shown if not action.option_strings]
        usage = [_form(flag) for flag in flags if flag.required]
        usage += ["[FLAGS]"] * (len(usage) < len(flags)) + [_form(other) for other in others]
        return (
            f"Usage: {self.prog} {' '.join(usage)}\n\n{(self.description or '').strip()}\n"
            f"{_table('Arguments', others)}{_table('Flags', flags)}"
        )
