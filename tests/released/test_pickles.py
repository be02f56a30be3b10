"""What release 4212b55 pickled still opens and works. Never change pickles_v1.pt.

Each object is stored beside what it gave in that release. Its hook states and a DDP model are in
tests/integrations/golden.
"""

import dataclasses
import json
import pickle
import pkgutil
from pathlib import Path

import pytest
import torch

import qcomm

GOLDEN = Path(__file__).parent / "pickles_v1.pt"


@pytest.fixture(params=["as released", "saved again"])
def saved(request):
    loaded = torch.load(GOLDEN, weights_only=False)
    return loaded if request.param == "as released" else pickle.loads(pickle.dumps(loaded))


def test_formats_keep_their_attributes(saved):
    for fmt, attributes in saved["formats"]:
        assert fmt == qcomm.get_format(attributes["spec"])
        if fmt.codec not in ("hfp8", "fp8"):  # the release gave the others HFP8's formula too
            del attributes["top"]
        options = attributes["options"]  # to which later releases may add
        now = {name: getattr(fmt, name) for name in attributes} | {
            "options": fmt.options[: len(options)]
        }
        assert now == attributes


def test_an_option_can_still_be_replaced_as_a_field(saved):
    for fmt, attributes in saved["formats"]:
        options = {name: getattr(fmt, name) for name in attributes["options"]}
        assert dataclasses.replace(qcomm.get_format(fmt.name), **options) == fmt


def test_codecs_and_their_contexts(saved):
    for codec, ctx, text, sent, decoded, padded in saved["codecs"]:
        assert repr(codec) == text
        assert isinstance(ctx, qcomm.QuantizationContext)
        for context in (ctx, None):
            actual = codec.encode(saved["x"], context), codec.decode(sent, context)
            torch.testing.assert_close(actual, (sent, decoded), rtol=0, atol=0)
        assert codec.padded_size(torch.ones(2, 40), [40], 0, codec.create_context()) == padded


def test_a_converted_model(saved):
    model, x, expected = saved["model"]
    ours = {type(layer).__name__ for layer in model if type(layer).__module__.startswith("qcomm")}
    assert len(ours) == 7
    torch.testing.assert_close(model(x), expected)  # another processor sums in another order


def test_reports_and_a_monitor(saved):
    for report, fields, text in saved["reports"]:
        # Later releases may add fields, which a dataclass's repr shows at its end.
        released = {key: report.to_dict()[key] for key in json.loads(fields)}
        assert json.dumps(released) == fields
        assert str(report).startswith(text.removesuffix(")"))
    monitor = saved["monitor"]
    for _ in range(7):
        monitor.end_step()
    assert (monitor.step, monitor.latest.step) == (8, 7)


def test_functions_classes_and_members_are_todays(saved):
    for path, found in saved["callables"].items():
        assert found is pkgutil.resolve_name(path), path
    for member in saved["members"]:
        assert member is getattr(qcomm, type(member).__name__)[member.name]


def test_a_released_name_can_be_allowed_for_weights_only_loading():
    """The changelog's upgrade step: allow each object together with its path in the file."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(GOLDEN)
    ours = [name for name in names if name.startswith("qcomm.")]
    assert "qcomm.formats.get_format" in ours
    with torch.serialization.safe_globals([(pkgutil.resolve_name(name), name) for name in ours]):
        refused = torch.serialization.get_unsafe_globals_in_checkpoint(GOLDEN)
    assert not set(ours) & set(refused)
