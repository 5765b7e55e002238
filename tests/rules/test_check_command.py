import pytest
from click.testing import CliRunner

from promalloc.cli.main import main
from tests.rules.loading import EVERY_KEY


def check(path):
    result = CliRunner().invoke(main, ["rules", "check", str(path)], catch_exceptions=False)
    return result.exit_code, result.stdout.splitlines()


def test_a_valid_file(tmp_path):
    path = tmp_path / "rules.yaml"
    path.write_text(EVERY_KEY)
    assert check(path) == (0, [f"{path} is valid: 2 rules, 1 signal, with 1 warning"])


def test_each_problem_has_file_line_and_hint(tmp_path):
    path = tmp_path / "rules.yaml"
    path.write_text("version: 1\nrules:\n  - name: a\n    requre: {}\n    strategy: pak\n")
    assert check(path) == (
        1,
        [
            f"{path}:4: unknown key 'requre' in a rule: did you mean require?",
            f"{path}:5: strategy: 'pak' is not known: did you mean pack?",
        ],
    )


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file or directory"), ("", "Is a directory")])
def test_a_file_that_cannot_be_read(tmp_path, name, cause):
    assert check(tmp_path / name) == (1, [f"{tmp_path / name}:1: cannot read the file: {cause}"])
