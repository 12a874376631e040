"""Problems as short strings, such as `mb32ic64ih56,f16,add,relu`, and files of them."""

import dataclasses
import difflib
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchbn import capi

SUITES = Path(__file__).parent / "suites"
_MOST_ELEMENTS = 2**48
_MOST_DIGITS = 15
# Max pools with a stride of 2: the window, and the zeros on each side, or None for SAME.
POOLS: dict[str, tuple[int, int | None]] = {
    "pool2": (2, 0),
    "pool2_same": (2, None),
    "pool2_zeros": (2, 1),
    "pool3": (3, 0),
    "pool3_same": (3, None),
    "pool3_zeros": (3, 1),
}
_WORDS: dict[str, tuple[str, Any]] = {
    **{name: ("dtype", name) for name in capi.DTYPES},
    **{name: ("mode", name) for name in capi.MODES},
    **{name: ("activation", name) for name in capi.ACTIVATIONS},
    **{name: ("pool", name) for name in POOLS},
    **{f"in_{name}": ("input_activation", name) for name in capi.ACTIVATIONS[1:]},
    "skip": ("skip", True),
    "gate": ("gate", True),
    "nhwc": ("layout", "nhwc"),
    "nchw": ("layout", "nchw"),
    "add": ("add", "before"),
    "add_after": ("add", "after"),
    "training": ("training", True),
    "inference": ("training", False),
}


class ParseError(ValueError):
    """Its message starts with the place."""


@dataclasses.dataclass(frozen=True)
class Problem:
    batch: int
    channels: int
    image: tuple[int, ...] = ()
    dtype: str = "f32"
    layout: str = "nhwc"
    mode: str = "persistent"
    activation: str = "none"
    add: bool = False
    training: bool = True
    epsilon: float = 1e-3
    adds_after: bool = False  # With `add`: after the activation.
    pool: str = ""  # One of POOLS, after the activation.
    skip: bool = False  # With a pool: the value before it is a result too.
    input_activation: str = "none"  # After a bias, and before the norm.
    gate: bool = False  # Squeeze-excite, after the activation.
    groups: int = 0  # Makes it a group norm, with a shift before it.
    repeats: int = 1  # Its weight in a total time.
    # The fields that its string set, which no flag or suite overrides.
    stated: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Outer, channels and inner."""
        area = math.prod(self.image)
        if self.mode == "per_activation":
            return self.batch, self.channels * area, 1
        if self.layout == "nchw":
            return self.batch, self.channels, area
        return self.batch * area, self.channels, 1

    @property
    def has_neighbours(self) -> bool:
        return bool(self.pool or self.gate or self.groups or self.input_activation != "none")

    @property
    def pooled_image(self) -> tuple[int, ...]:
        if not self.pool:
            return self.image
        window, zeros = POOLS[self.pool]
        reach = -1 if zeros is None else window - 2 * zeros - 2
        return tuple((size - reach) // 2 for size in self.image)

    @property
    def padding(self) -> tuple[int, ...]:
        """Before the pool's first row and its first column."""
        window, zeros = POOLS[self.pool]
        pairs = zip(self.image, self.pooled_image, strict=True)
        same = [(2 * pooled + window - 2 - size) // 2 for size, pooled in pairs]
        return tuple(same) if zeros is None else (zeros, zeros)

    @property
    def result_shape(self) -> tuple[int, int, int]:
        """That of y and dy."""
        return dataclasses.replace(self, image=self.pooled_image).shape

    def with_defaults(self, **fields: Any) -> "Problem":
        unstated = {name: value for name, value in fields.items() if name not in self.stated}
        return dataclasses.replace(self, **unstated)

    def with_batch(self, batch: int) -> "Problem":
        if max(batch, 1) * self.channels * math.prod(self.image) > _MOST_ELEMENTS:
            raise ParseError(f"--mb is {batch}, which puts {self} past the limit of 2^48 elements")
        return dataclasses.replace(self, batch=batch)

    def __str__(self) -> str:
        sizes = zip(("id", "ih", "iw")[3 - len(self.image) :], self.image, strict=True)
        words = [
            f"mb{self.batch}ic{self.channels}" + "".join(f"{key}{size}" for key, size in sizes),
            self.dtype,
            self.layout,
            self.mode if self.mode != "persistent" else "",
            f"in_{self.input_activation}" if self.input_activation != "none" else "",
            ("add_after" if self.adds_after else "add") if self.add else "",
            self.activation,
            self.pool,
            "skip" * self.skip,
            "gate" * self.gate,
            f"groups{self.groups}" if self.groups else "",
            "training" if self.training else "inference",
            f"eps{self.epsilon!r}" if self.epsilon != Problem.epsilon else "",
        ]
        return ",".join(filter(None, words))


class _Parser:
    def __init__(self, text: str, place: str, indent: int) -> None:
        self.text, self.place, self.indent = text, place, indent

    def error(self, index: int, message: str) -> ParseError:
        shown = self.text if len(self.text) <= 80 else self.text[:77] + "..."
        return ParseError(f"{self.place}:{self.indent + index + 1}: in {shown!r}, {message}")

    def shape(self, text: str) -> dict[str, Any]:
        sizes: dict[str, int] = {}
        index = 0
        while index < len(text):
            match = re.compile(r"(mb|ic|id|ih|iw)([0-9]+)_?").match(text, index)
            if not match:
                raise self.error(index, "expected mb, ic, id, ih or iw, and a whole number")
            if match[1] in sizes:
                raise self.error(index, f"{match[1]} is given twice: remove one")
            if len(match[2]) > _MOST_DIGITS:
                raise self.error(index, f"{match[1]} is past the limit of 2^48 elements")
            sizes[match[1]] = int(match[2])
            index = match.end()
        if not sizes.get("ic"):
            raise self.error(0, "the channels are missing or 0: add them, as in ic64")
        if "id" in sizes:
            sizes.setdefault("ih", sizes["id"])
        if "ih" in sizes:
            sizes.setdefault("iw", sizes["ih"])
        sizes.setdefault("mb", 2)
        if math.prod(size or 1 for size in sizes.values()) > _MOST_ELEMENTS:
            raise self.error(0, "the size is past the limit of 2^48 elements")
        image = tuple(sizes[key] for key in ("id", "ih", "iw") if key in sizes)
        return {"batch": sizes["mb"], "channels": sizes["ic"], "image": image}

    def word(self, word: str, index: int) -> tuple[str, Any]:
        if word in _WORDS:
            return _WORDS[word]
        if re.fullmatch(r"x[1-9][0-9]{0,5}", word):
            return "repeats", int(word[1:])
        if re.fullmatch(r"groups[1-9][0-9]{0,8}", word):
            return "groups", int(word.removeprefix("groups"))
        if re.fullmatch(r"eps([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?", word):
            if math.isfinite(epsilon := float(word[3:])):
                return "epsilon", epsilon
        close = difflib.get_close_matches(word[:40].lower(), _WORDS, n=1)
        hint = (
            f"did you mean {close[0]}?"
            if close
            else f"use {', '.join(_WORDS)}, groups8, eps1e-5 or x3"
        )
        raise self.error(index, f"{word[:40]!r} is not an option: {hint}")

    def require(self, fields: dict[str, Any], what: str, **needed: Any) -> None:
        for name, value in needed.items():
            if fields.setdefault(name, value) != value:
                raise self.error(0, f"{what} goes with no {name.replace('_', ' ')}: remove one")

    def problem(self) -> Problem:
        shape, *words = self.text.split(",")
        fields = self.shape(shape.rstrip())
        index = len(shape) + 1
        for word in words:
            name, value = self.word(word.strip(), index)
            if name in fields:
                raise self.error(index, f"the {name} is given twice: remove one")
            fields[name] = value
            index += len(word) + 1
        if "add" in fields:
            fields |= {"add": True, "adds_after": fields["add"] == "after"}
        if "pool" in fields:
            needed = {"mode": "persistent", "add": False}
            fits = len(fields["image"]) == 2 and min(Problem(**fields).pooled_image) > 0
            if not fits or min(fields["image"]) == 0 or needed | fields != fields | needed:
                raise self.error(
                    0, "a pool needs 2-D images that hold its window, and no add or mode"
                )
            fields |= needed
        if "skip" in fields and "pool" not in fields:
            raise self.error(0, "a skip needs a pool: add one, such as pool2")
        if "input_activation" in fields:
            self.require(fields, "an activation before the norm", activation="none")
        if "gate" in fields:
            self.require(
                fields, "a gate", mode="persistent", add=False, pool="", input_activation="none"
            )
        if "groups" in fields:
            if fields["channels"] % fields["groups"] or not fields.setdefault("training", True):
                raise self.error(0, "groups must divide the channels, and go only with training")
            self.require(
                fields,
                "a group norm",
                mode="persistent",
                pool="",
                gate=False,
                input_activation="none",
            )
        return Problem(**fields, stated=frozenset(fields))


def parse(text: str, place: str = "problem") -> Problem:
    return _Parser(text.strip(), place, len(text) - len(text.lstrip())).problem()


def read_file(path: Path) -> list[Problem]:
    """One problem a line. `#` starts a comment."""
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ParseError(f"{path}: cannot be read as text: {error}") from None
    lines = (line.partition("#")[0] for line in re.split(r"\r\n?|\n", text))
    found = [parse(line, f"{path}:{n}") for n, line in enumerate(lines, 1) if line.strip()]
    if not found:
        raise ParseError(f"{path}: holds no problem: add a line such as mb32ic64ih56")
    return found


def suite_names() -> list[str]:
    return sorted(path.stem for path in SUITES.glob("*.txt"))


def load(arguments: Iterable[str]) -> list[Problem]:
    """Each argument is a problem, the name of a suite, or @ and the path of a file."""
    found = []
    for number, argument in enumerate(arguments, 1):
        if argument in suite_names():
            found += read_file(SUITES / f"{argument}.txt")
        elif argument.startswith("@"):
            found += read_file(Path(argument[1:]))
        else:
            try:
                found.append(parse(argument, f"argument {number}"))
            except ParseError as error:
                suites = ", ".join(suite_names())
                raise ParseError(f"{error} (or give @file, or a suite: {suites})") from None
    return found
