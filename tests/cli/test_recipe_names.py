"""Every command that trains or applies a model names its recipe."""

import fastcxr

RECIPE_OPTIONS = ("--recipe", "hog-dcv", "--classifier", "ridge", "--set", "size=64")


def test_commands_name_the_recipe_of_a_saved_model(run, tmp_path):
    first, second = (fastcxr.write_phantom_study(tmp_path / str(seed), 12, 64, seed) for seed in range(2))
    model = tmp_path / "first.model"
    commands = [
        ("train", first, *RECIPE_OPTIONS, "--updatable", "--no-baselines", "-o", model),
        ("train", second, "--update", model, "-o", tmp_path / "second.model"),
        ("calibrate", model, second, "-o", tmp_path / "local.model"),
        ("predict", model, second, "-o", tmp_path / "predictions.csv"),
        ("score", model, second, "--no-baselines"),
        ("info", model),
    ]
    for command in commands:
        assert "Recipe: hog-dcv with classifier ridge" in " ".join(run(*command).stdout.split()), command
