"""The types that editors see agree with the options that are declared."""

import annotationlib
import inspect
import re
from dataclasses import fields
from typing import Any

import pytest

import rnnkit
from rnnkit import signatures
from rnnkit.options import Options, Sampling, value_type
from rnnkit.tasks import TASKS, task_named


def declared(*classes):
    return {field.name: field for each in classes for field in fields(each)}


@pytest.mark.parametrize(
    ("arguments", "options", "others"),
    [
        ("Training", declared(*(task_named(name).options_class for name in TASKS)), {"valid", "start_from", "quiet"}),
        ("Decoding", declared(*(task_named(name).decoding_class for name in TASKS)), set()),
        ("Sampling", declared(Sampling), {"n"}),
        ("Reading", {name: declared(Options)[name] for name in Options().group("Reading")}, set()),
    ],
)
def test_the_keyword_arguments_are_the_options(arguments, options, others):
    typed = getattr(signatures, f"{arguments}Arguments")
    annotations = annotationlib.get_annotations(typed, format=annotationlib.Format.FORWARDREF)
    assert annotations.keys() ^ options.keys() == others
    for name in annotations.keys() & options.keys():
        if (kind := value_type(options[name])) not in (str, Any):
            assert annotations[name] == kind, name


def test_train_has_an_overload_for_each_task():
    source = inspect.getsource(inspect.getmodule(rnnkit.train))
    assert [
        name for name, kind in TASKS.items() if f'Literal["{name}"]' not in source or f"Model[{kind}]" not in source
    ] == []


def test_the_public_signatures_can_be_inspected_and_hide_no_options():
    public = [getattr(rnnkit, name) for name in rnnkit.__all__] + [
        each for name, each in vars(rnnkit.Model).items() if name[0] != "_"
    ]
    for function in filter(inspect.isfunction, public):
        assert not re.search(r"(\*\*\w+:|->) '?Any\b", str(inspect.signature(function))), function
