"""Read the text of one PTX kernel."""

import functools
import re
from typing import NamedTuple


class Instruction(NamedTuple):
    text: str
    guard: str | None  # a predicate, after "!" if it is negated
    opcode: str  # with its modifiers
    operands: list[str | list[str]]  # a vector is a list


class Program(NamedTuple):
    name: str
    parameters: dict[str, int]  # their sizes in bytes
    registers: dict[str, str]  # their types, with floats as bits
    labels: dict[str, int]  # where in `code` each one is
    code: list[Instruction]


@functools.lru_cache(maxsize=16)
def parse(ptx):
    text = re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", ptx.split(".section")[0], flags=re.MULTILINE)
    head, _, body = text.partition(".entry")[2].partition("{")
    declared = re.findall(r"\.param \.[a-z](\d+) [^,)]*?(\w+)\s*[,)]", head)
    parameters = {name: int(bits) // 8 for bits, name in declared}
    program = Program(head.partition("(")[0].strip(), parameters, {}, {}, [])
    for statement in body.split(";"):
        statement = statement.lstrip("{} \t\n")
        while label := re.match(r"([$\w]+):(?!:)[{}\s]*", statement):
            program.labels[label[1]] = len(program.code)
            statement = statement[label.end() :]
        if declaration := re.fullmatch(r"\.reg\s+\.(\w+)\s+(.*)", statement):
            kind = declaration[1].replace("f", "b")
            program.registers.update(dict.fromkeys(_names(declaration[2]), kind))
        elif statement and not statement.startswith(".pragma"):
            program.code.append(_instruction(statement.split()))
    return program


def _names(declared):
    """`a, r<2>` declares a, r0 and r1."""
    for name, count in re.findall(r"([%\w]+)(?:<(\d+)>)?", declared):
        yield from (f"{name}{index}" for index in range(int(count))) if count else [name]


def _instruction(words):
    text = " ".join(words)
    guard = words.pop(0)[1:] if text.startswith("@") else None
    listed = re.findall(r"\{[^}]*\}|[^,]+", "".join(words[1:]))
    operands = [each[1:-1].split(",") if each[0] == "{" else each for each in listed]
    return Instruction(text, guard, words[0], operands)
