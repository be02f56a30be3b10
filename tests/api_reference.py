"""Write docs/api.md from the public signatures and docstrings: `make api-docs`."""

import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import re
import sys
import textwrap
from pathlib import Path

from torch import nn

from tests.programs import ROOT

PAGE = ROOT / "docs/api.md"

# Every module that has an `__all__`. A name is shown under the first that lists it.
MODULES = [
    "qcomm",
    "qcomm.lossless",
    "qcomm.metrics",
    "qcomm.norm",
    "qcomm.integrations.deepspeed",
    "qcomm.integrations.transformers",
    "qcomm.integrations.accelerate",
    "qcomm.integrations.lightning",
    "qcomm.integrations.torchrec",
    "qcomm.quantize_comm",
    "qcomm.quantize_utils",
    "qcomm.split_embedding_configs",
    "qcomm.quantize",
    "qcomm.quantize.quantize_ops",
]

# A section's title, its page in the manual, and where its names are defined, in order.
SECTIONS = [
    ("DDP and FSDP2", "training.md", ["integrations.ddp", "integrations.fsdp"]),
    ("DeepSpeed", "deepspeed.md", ["integrations.deepspeed"]),
    (
        "Trainers",
        "frameworks.md",
        ["integrations.transformers", "integrations.accelerate", "integrations.lightning"],
    ),
    ("Regions", "regions.md", ["interception.regions"]),
    ("The profile", "profile.md", ["interception.profiles", "interception"]),
    ("Weight sync", "weight-sync.md", ["distributed.weight_sync"]),
    ("Collectives", "collectives.md", ["distributed.api", "distributed"]),
    ("Formats", "formats.md", ["codec.functional", "formats.registry", "formats", "codec"]),
    ("Lossless encoding", "lossless.md", ["lossless"]),
    ("Measuring the error", "measuring-error.md", ["metrics.measure", "metrics"]),
    ("Norms", "norms.md", ["norm"]),
    (
        "FBGEMM's names",
        "migration.md",
        ["fbgemm.codec", "fbgemm.schemes", "fbgemm", "integrations"],
    ),
]

# Members that other parts of qcomm use. They are no part of the API, and may change.
INTERNAL = {
    "Format": {
        *("groups", "nbytes", "keeps_non_finite", "code_bits", "dtype", "top"),
        *("rounding_offset", "poison", "code_alignment", "pads_with_last", "block_size"),
    },
    "CompressionCallback": {
        *("on_fit_start", "on_train_start", "teardown", "state_dict", "load_state_dict"),
        *("on_train_batch_start", "on_train_batch_end"),
    },
    "TrainerCompression": {"on_train_begin", "on_step_end"},
    "ErrorFeedback": {"reducer_for"},
    "DeepSpeedState": {"follow_trainer", "count_own_steps"},
    "FSDPState": {"follow_trainer"},
    "HookState": {"follow_trainer", "attach", "check_parameters", "reduce_bucket"},
    "Monitor": {"sampling", "record", "count", "end_step"},
}
NOT_CONSTRUCTED = {"Format", "FSDPState", "Comparison", "ErrorReport", "GradientReport", "Sample"}
NOT_CONSTRUCTED |= {"Traffic", "Estimate", "TrainerCompression", "DeepSpeedState"}

INTRODUCTION = """\
# API reference

Every public name is here, or among [FBGEMM's](migration.md#names). Modules and members that are in
neither place may change in any release.

- A `format` is a name such as `"rot6"` or `"mx4:group_size=64"`, or a `Format`. Whatever takes one
  raises what [`get_format`](#qcommget_format) does if it is wrong.
- Arguments are checked before anything is written or sent.
- `make api-docs` writes this page from the docstrings.
"""


def public():
    """Map each public object to all the dotted paths that export it."""
    paths = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                paths.setdefault(value, []).append(f"{module.__name__}.{name}")
    return paths


def members(kind):
    """Return the public methods and properties that qcomm defines for a class, by name."""
    if not inspect.isclass(kind) or issubclass(kind, nn.Module):
        return {}
    skipped = INTERNAL.get(kind.__name__, set()) | set(_terms(_sections(kind)["Attributes"]))
    return {
        name: getattr(kind, name)
        for base in kind.__mro__
        if base.__module__.startswith("qcomm")
        for name, value in vars(base).items()
        if name[0] != "_" and name not in skipped
        if inspect.isfunction(value) or isinstance(value, property | staticmethod)
    }


def exceptions(value):
    """Return the names of the exceptions under a docstring's `Raises:`."""
    return set(_terms(_sections(value)["Raises"]))


def page():
    parts, left, shown = [INTRODUCTION.rstrip()], public(), {}
    for title, guide, homes in SECTIONS:
        parts.append(f"## {title}\n\nSee [the guide]({guide}).")
        for home in homes:
            ours = [
                value for value in left if _place_in_source(value)[0].startswith(f"qcomm.{home}")
            ]
            for value in sorted(ours, key=_place_in_source):
                parts += _entry(value, left.pop(value), shown)
    assert not left, f"add a section for {left}"
    return "\n\n".join(parts) + "\n"


def _place_in_source(value):
    return _definitions()[id(value)]


@functools.cache
def _definitions():
    """Map each object's id to the module and line that define it."""
    modules = {module for name, module in sys.modules.items() if name.startswith("qcomm.")}
    return {
        id(getattr(module, node.name)): (module.__name__, node.lineno)
        for module in modules
        for node in ast.parse(Path(module.__file__).read_text()).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
    }


def _entry(value, paths, shown):
    """Yield one object's paragraphs. `shown` maps each member to the class that described it."""
    yield f"### `{paths[0]}`"
    if inspect.isclass(value) and issubclass(value, nn.Module):
        yield f"It takes the arguments of `torch.nn.{value.__name__}`."
    elif isinstance(value, enum.EnumType):
        yield _wrap(f"An enum: {', '.join(f'`{m.name} = {m.value!r}`' for m in value)}.")
    elif value.__name__ not in NOT_CONSTRUCTED:
        yield _signature(value.__name__, value)
    yield from _description(value)
    if dataclasses.is_dataclass(value) and not _sections(value)["Attributes"]:
        fields = (f"`{field.name}: {_short(field.type)}`" for field in dataclasses.fields(value))
        yield _wrap(f"**Fields:** {', '.join(fields)}.")
    if paths[1:]:
        modules = (f"`{path.rpartition('.')[0]}`" for path in paths[1:])
        yield _wrap(f"Also in {', '.join(modules)}.")

    inherited = {}
    for name, member in members(value).items():
        if shown.setdefault(member, value) is not value:
            inherited.setdefault(shown[member], []).append(f"`{name}`")
            continue
        yield f"#### `{value.__name__}.{name}`"
        if isinstance(member, property):
            yield _code(f"{name}: {_short(member.fget.__annotations__['return'])}")
        else:
            yield _signature(name, member)
        yield from _description(member)
    for other, names in inherited.items():
        yield _wrap(f"It has {', '.join(names)}, as `{other.__name__}` does.")


def _signature(name, value):
    signature = inspect.signature(value)
    words = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(w[0] == "*" for w in words):
            words.append("*")
        if parameter.name != "self":
            words.append(_short(str(parameter)))
    result = "" if inspect.isclass(value) else f" -> {_short(signature.return_annotation)}"
    line = f"{name}({', '.join(words)}){result}"
    if len(line) > 96:
        line = "".join([f"{name}(\n", *(f"    {word},\n" for word in words), f"){result}"])
    return _code(line)


def _short(text):
    """Types without their modules, and enums as one writes them."""
    text = text if isinstance(text, str) else inspect.formatannotation(text)
    text = re.sub(r"<(\w+\.\w+): \d+>", r"\1", text).replace("RedOpType", "ReduceOp")
    text = text.replace("Optional[~T]", "T | None").replace("~T", "T")
    return re.sub(r"\b(?:[a-z_]\w*\.)+(?=[A-Z])", "", text)


def _code(text):
    return f"```py\n{text}\n```"


def _sections(value):
    """A docstring's sections by title. Its opening paragraphs have the title ""."""
    assert value.__doc__, f"{value} needs a docstring"
    pieces = re.split(r"\n\n(\w+):\n", inspect.cleandoc(value.__doc__))
    found = dict(zip(["", *pieces[1::2]], map(textwrap.dedent, pieces[::2]), strict=True))
    return {"": "", "Args": "", "Attributes": "", "Returns": "", "Raises": ""} | found


def _items(section):
    """(terms, text) for each item of "term, term: text", whose further lines are indented."""
    for item in filter(None, re.split(r"\n(?=\S)", section)):
        terms, text = item.split(": ", 1)
        yield terms.split(", "), text


def _terms(section):
    return [term for terms, _ in _items(section) for term in terms]


def _description(value):
    for title, text in _sections(value).items():
        if not title:
            yield from map(_wrap, text.split("\n\n"))
        elif title == "Returns" and text:
            yield _wrap(f"**Returns:** {text[0].lower()}{text[1:]}")
        elif text:
            lines = [
                _wrap(f"- {', '.join(f'`{term}`' for term in terms)}: {words}", "  ")
                for terms, words in _items(text)
            ]
            yield "\n".join([f"**{title.replace('Args', 'Arguments')}**\n", *lines])


def _wrap(text, indent=""):
    # Spaces inside code are hidden from the wrapping, so that no span is cut in two.
    text = re.sub(r"`.*?`", lambda span: span[0].replace(" ", "\0"), " ".join(text.split()))
    text = textwrap.fill(text, 100, subsequent_indent=indent, break_on_hyphens=False)
    return text.replace("\0", " ")


if __name__ == "__main__":
    PAGE.write_text(page())
