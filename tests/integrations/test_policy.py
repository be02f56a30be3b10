"""Which of the `overrides` a parameter gets, against `fnmatch` on one pattern at a time."""

import itertools
from fnmatch import fnmatchcase

import pytest

from qcomm.training.policy import Policy

PATTERNS = ["*.bias", "a*b*s", "a.[0-1].*", "[!a]*", "a|b", "(a)", "x[[]0]", "?", "a.0.bias"]
NAMES = ["a.0.bias", "a.1.weight", "a.2.weight", "abs", "a|b", "(a)", "x[0]", "a", "a\n.bias"]


def test_a_parameter_gets_the_first_pattern_that_matches_any_of_its_names():
    for patterns in itertools.permutations(PATTERNS, 2):
        overrides = dict(zip(patterns, ["rot2", "rot3"], strict=True))
        policy = Policy.of("rot8", overrides=overrides)
        for names in [(), *itertools.combinations_with_replacement(NAMES, 2)]:
            matches = [overrides[p] for p in patterns if any(fnmatchcase(n, p) for n in names)]
            assert policy.gradient_formats(names)[0].spec == [*matches, "rot8"][0]


def test_a_pattern_must_match_a_name_even_if_an_earlier_one_takes_it():
    parameters = {name: [name] for name in NAMES}
    overrides = dict.fromkeys(["*", *PATTERNS], "rot2")
    Policy.of("rot8", overrides=overrides).check_matches(parameters)
    with pytest.raises(ValueError, match="'bias', which matches no parameter"):
        Policy.of("rot8", overrides=overrides | {"bias": "rot2"}).check_matches(parameters)
