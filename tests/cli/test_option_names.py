"""The library names Python parameters, and the command line formats them as options."""

import ast
import re
from pathlib import Path

import pytest

import fastcxr
from fastcxr._utils.parameter_names import format_parameter, use_parameter_formatter
from fastcxr.cli import main
from fastcxr.cli.option_names import format_option, get_option_name
from fastcxr.datasets.schema import _ROLE_PARAMETERS
from fastcxr.exceptions import InputError

PACKAGE_DIRECTORY = Path(fastcxr.__file__).parent
OPTION_NAMES = {name for command in main.commands.values() for option in command.params for name in option.opts}


@pytest.fixture(scope="module")
def library_modules():
    paths = {path.relative_to(PACKAGE_DIRECTORY).as_posix(): path for path in PACKAGE_DIRECTORY.rglob("*.py")}
    return {name: ast.parse(path.read_bytes()) for name, path in paths.items() if not name.startswith("cli/")}


def find_format_parameter_calls(tree):
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return {call for call in calls if getattr(call.func, "id", None) == "format_parameter"}


def test_library_strings_contain_no_option_name(library_modules):
    matches = [
        (module_name, word)
        for module_name, tree in library_modules.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        for word in re.findall(r"--[a-z][a-z-]*", node.value)
        if word in OPTION_NAMES
    ]
    assert matches == [("store/migration.py", "--root")]  # a constant of the store format


def test_get_option_name_covers_every_parameter_in_a_message(library_modules):
    calls = [call for tree in library_modules.values() for call in find_format_parameter_calls(tree)]
    arguments = [call.args[0] for call in calls]
    parameter_names = {argument.value for argument in arguments if isinstance(argument, ast.Constant)}
    assert parameter_names
    computed_names = {ast.unparse(argument) for argument in arguments if not isinstance(argument, ast.Constant)}
    assert computed_names == {"_ROLE_PARAMETERS[role]", "label_parameters[0]"}
    parameter_names |= {*_ROLE_PARAMETERS.values(), "positive", "findings", "score_column", "map_labels", "harmonise"}
    assert {name for name in parameter_names if get_option_name(name) not in OPTION_NAMES} == set()


def test_format_parameter_is_not_called_at_import_time(library_modules):
    for module_name, tree in library_modules.items():
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
        statements = [statement for function in functions for statement in function.body]
        deferred_calls = {call for statement in statements for call in find_format_parameter_calls(statement)}
        assert find_format_parameter_calls(tree) == deferred_calls, module_name


@pytest.mark.parametrize(
    ("arguments", "expected_python", "expected_option"),
    [
        (["root"], "`root`", "--root"),
        (["skip_unreadable", True], "`skip_unreadable=True`", "--skip-unreadable"),
        (["tags", False], "`tags=False`", "--no-tags"),
        (["n_jobs", 2], "`n_jobs=2`", "-j 2"),
        (["map_labels", {"positive": ""}], "`map_labels={'positive': ''}`", "--map-label 'positive='"),
        (["map_labels", {"-1": "0"}], "`map_labels={'-1': '0'}`", "--map-label='-1=0'"),
        (["map_labels", {"": "normal"}], "`map_labels={'': 'normal'}`", "--map-label '=normal'"),
        (["vary", {"size": [8, 16]}], "`vary={'size': [8, 16]}`", "--vary size=8,16"),
        (["read_options", {"bits": 12}], "`read_options={'bits': 12}`", "--bits 12"),
        (["label_column", "$(x)"], "`label_column='$(x)'`", "--label-column '$(x)'"),
    ],
)
def test_format_parameter_uses_the_syntax_of_the_caller(arguments, expected_python, expected_option):
    with use_parameter_formatter(format_option):
        assert format_parameter(*arguments) == expected_option
    assert format_parameter(*arguments) == expected_python


def test_format_parameter_omits_text_values_from_the_public_version():
    assert format_parameter("root", "patient-17").public == "`root`"


def test_main_leaves_file_names_unchanged(run, tmp_path):
    manifest = tmp_path / "`path_column`.csv"
    manifest.write_text("scan,label\na.png,x\n")
    stderr = run("manifest", manifest, "-o", tmp_path / "output.csv", status=2).stderr
    assert manifest.name in stderr
    assert "--path-column" in stderr
    with pytest.raises(InputError, match=r"\s`path_column`\s"):
        fastcxr.load_dataset(manifest)
