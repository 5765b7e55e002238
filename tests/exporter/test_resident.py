"""Tests reading the lists of loaded models."""

import os

import pytest

from promalloc_exporter import names
from promalloc_exporter.collectors import resident
from promalloc_exporter.collectors.resident import (
    MAX_BYTES,
    MAX_ENTRIES,
    MAX_FILES,
    MAX_NAMES,
    resident_models,
)


def read(path):
    problems = []
    return resident_models(path, problems.append), "; ".join(problems)


def served(exporter):
    metrics = exporter.scrape()
    works = metrics.value(names.COLLECTOR_SUCCESS, collector="resident")
    return set(metrics.by("model", names.RESIDENT_INFO)), works


def test_each_scrape_rereads_the_default_path_and_names_are_escaped(start_exporter):
    exporter = start_exporter(None)
    assert served(exporter) == (set(), 1)
    exporter.state_dir.mkdir(exist_ok=True)
    path = exporter.state_dir / "resident"
    for models in ({"llama"}, {"007", "1e3", "NaN", 'a"} 1', "C:\\new", "通义 7B", "org/c#-coder"}):
        path.write_text("\n".join(models))
        assert served(exporter) == (models, 1)
    path.unlink()
    assert served(exporter) == (set(), 1)


def test_a_bad_file_is_logged_and_hides_no_other(start_exporter, tmp_path):
    (tmp_path / "a").write_bytes(b"\x00\x01\ncaf\xe9\n" + b"x" * 254 + b"\nqwen\n")
    (tmp_path / "b").write_text("llama")
    exporter = start_exporter(None, "--resident", str(tmp_path))
    assert served(exporter) == ({"llama", "qwen"}, 0)
    assert "'a' has a line" in exporter.log


@pytest.mark.parametrize(
    "content",
    [
        b"llama\nqwen\n",
        b"qwen\rllama",
        b"\xef\xbb\xbfllama\r\n\xef\xbb\xbfqwen\r\n",
        b"\n  llama\t\n \n\nqwen\xc2\xa0\nllama\n",
        b"# caf\xe9\nllama  # port 8000\n  #mistral\nqwen",
        "\ufeffllama\r\nqwen\r\n".encode("utf-16-le"),
        "\ufeffllama\r\nqwen\r\n".encode("utf-16-be"),
    ],
)
def test_encodings_line_endings_and_comments_do_not_change_the_names(tmp_path, content):
    (tmp_path / "list").write_bytes(content)
    assert read(tmp_path / "list") == read(tmp_path) == (["llama", "qwen"], "")


def test_only_plain_visible_files_of_a_directory_are_read(tmp_path):
    directory = tmp_path / "lists"
    (directory / "inner").mkdir(parents=True)
    for name in ("../private", "inner/a", ".a", ".a.swp", "a~", "#a#", "a.bak", "a.BAK", "a.tmp"):
        (directory / name).write_text("unwanted")
    (directory / "link").symlink_to(tmp_path / "private")
    os.mkfifo(directory / "fifo")
    (directory / "a").write_text("llama\nqwen")
    (directory / "b.txt").write_text("llama\ngemma")
    assert read(directory) == (["gemma", "llama", "qwen"], "")


def test_entries_that_change_after_the_listing_are_not_read(tmp_path, monkeypatch):
    (tmp_path / ".private").write_text("unwanted")
    (tmp_path / "link").symlink_to(".private")
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "folder").mkdir()
    (tmp_path / "good").write_text("llama")
    monkeypatch.setattr(resident, "_file_names", lambda *_: ["link", "fifo", "folder", "gone", "good"])
    models, problems = read(tmp_path)
    assert models == ["llama"]
    assert [problem.split("'")[1] for problem in problems.split("; ")] == ["link", "fifo", "folder"]


def test_the_path_itself_may_be_a_link_but_not_a_fifo(tmp_path):
    (tmp_path / "list").write_text("llama")
    (tmp_path / "to-file").symlink_to("list")
    (tmp_path / "to-directory").symlink_to(".")
    os.mkfifo(tmp_path / "fifo")
    assert read(tmp_path / "to-file") == read(tmp_path / "to-directory") == (["llama"], "")
    models, problems = read(tmp_path / "fifo")
    assert models == [] and "not a regular file" in problems


@pytest.mark.parametrize(("room", "expected"), [(7, []), (12, ["llama-3-70b"])])
def test_a_large_file_is_cut_between_lines(tmp_path, room, expected):
    (tmp_path / "a").write_text("\n" * (MAX_BYTES - room) + "llama-3-70b\nqwen\n")
    models, problems = read(tmp_path)
    assert models == expected and "16 KiB of 'a'" in problems


def test_a_long_list_does_not_crowd_out_a_short_one(tmp_path):
    (tmp_path / "a").write_text("\n".join(f"m{number}" for number in range(2 * MAX_NAMES)))
    (tmp_path / "z").write_text("zephyr")
    models, problems = read(tmp_path)
    assert len(models) == MAX_NAMES and "zephyr" in models
    assert f"{MAX_NAMES} models" in problems


def test_the_number_of_files_is_bounded(tmp_path):
    listed = [f"{number:04}" for number in range(MAX_ENTRIES + 1)]
    for name in listed[:-1]:
        (tmp_path / name).write_text(name)
    assert read(tmp_path) == (listed[:MAX_FILES], f"only the first {MAX_FILES} files are read; delete some")
    (tmp_path / listed[-1]).touch()
    assert f"{MAX_ENTRIES} entries" in read(tmp_path)[1]
